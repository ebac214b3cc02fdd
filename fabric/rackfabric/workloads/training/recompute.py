"""Choose what a training layout recomputes or offloads, so that it fits in HBM."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rackfabric.workloads.llm.layers import ACTIVATIONS, NORMS, PROJECTIONS
from rackfabric.workloads.llm.roofline import Roofline
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import TrainOptions
from rackfabric.workloads.training.layout import TrainLayout, leaves_recompute_open
from rackfabric.workloads.training.memory import fits_in_hbm, whole_model
from rackfabric.workloads.training.stages import chunk_compute, layer_kernels

_FAST_HOST_BYTES_PER_S = 100e9  # Over a slower link, such as PCIe, offloading must be asked for.


def with_least_recompute(
    shape: ModelShape, layout: TrainLayout, roofline: Roofline, options: TrainOptions
) -> TrainLayout:
    """Return the layout with the cheapest recomputation or offloading that makes it fit.

    Recomputation that the options fix is kept. If nothing fits, it saves no more than the options ask for.
    """
    if not leaves_recompute_open(options):
        return layout
    fits = partial(fits_in_hbm, shape, roofline=roofline)
    stage_layers, must_recompute = layout.stage_layers(shape), options["recompute"] == "partial"

    def fewest_layers(with_layers: Callable[[int], TrainLayout]) -> TrainLayout:
        return with_layers(1 + bisect_left(range(1, stage_layers), True, key=lambda n: fits(with_layers(n))))

    if not must_recompute:
        if fits(layout):
            return layout
        if not roofline.fused_attention and fits(selective := replace(layout, recompute="selective")):
            return selective
        has_fast_host = (roofline.gpu.host_rate or 0) >= _FAST_HOST_BYTES_PER_S
        if has_fast_host and layout.pp == 1 and not layout.offload_layers:
            offloading = fewest_layers(lambda layers: replace(layout, offload_layers=layers))
            if fits(offloading) and _hides_offloading(shape, layout, offloading, roofline):
                return offloading
    cheapest = most_modules = replace(layout, recompute="partial", recompute_modules=(NORMS, ACTIVATIONS))
    if fits(cheapest):
        return cheapest
    if shape.latent:  # Its queries, keys and values are many times as large as the vectors they come from.
        most_modules = replace(cheapest, recompute_modules=(NORMS, ACTIVATIONS, PROJECTIONS))
        if fits(most_modules):
            return most_modules
    if not fits(full := replace(layout, recompute="full")):
        return cheapest if must_recompute else layout
    some_layers = fewest_layers(lambda layers: replace(most_modules, recompute_layers=layers))
    return full if some_layers.recompute_layers == stage_layers else some_layers


def _hides_offloading(
    shape: ModelShape, layout: TrainLayout, offloading: TrainLayout, roofline: Roofline
) -> bool:
    """Tell whether the copies to the host take no longer than the forward pass."""
    layers, model = layer_kernels(shape, layout, roofline), whole_model(shape, layout)
    return chunk_compute(layers, offloading, model).forward == chunk_compute(layers, layout, model).forward
