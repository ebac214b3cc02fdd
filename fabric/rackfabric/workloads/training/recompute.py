"""The least recomputation, or offloading, with which a layout fits in HBM."""

from bisect import bisect_left
from dataclasses import replace

from rackfabric.workloads.llm.layers import ACTIVATIONS, NORMS, PROJECTIONS
from rackfabric.workloads.llm.roofline import Roofline
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.training.layout import Layout
from rackfabric.workloads.training.memory import peak_memory
from rackfabric.workloads.training.stages import chunk_compute, layers_of, whole_model

_FAST_HOST = 100e9  # bytes a second. Over PCIe, offloading is not chosen unasked.


def least_that_fits(
    shape: ModelShape, layout: Layout, roofline: Roofline, at_least_some: bool = False
) -> Layout:
    """Return the layout with the cheapest way to save enough memory. If none does, it saves none."""

    def fits(candidate: Layout) -> bool:
        return peak_memory(shape, candidate, roofline.fused_attention).total <= roofline.hbm_bytes

    def fewest_layers(start: Layout, key: str) -> Layout:
        candidates = [replace(start, **{key: n}) for n in range(1, stage_layers + 1)]  # type: ignore[arg-type]
        return candidates[min(bisect_left(candidates, True, key=fits), stage_layers - 1)]

    stage_layers, plain = -(-shape.layers // layout.pp), replace(layout, recompute="none")
    if not at_least_some:
        if fits(plain):
            return plain
        if not roofline.fused_attention and fits(selective := replace(plain, recompute="selective")):
            return selective
        if (roofline.gpu.host_rate or 0) >= _FAST_HOST and layout.pp == 1 and not layout.offload_layers:
            offloading = fewest_layers(plain, "offload_layers")
            if fits(offloading) and _is_free(shape, plain, offloading, roofline):
                return offloading
    cheap = replace(plain, recompute="partial", recompute_modules=f"{NORMS},{ACTIVATIONS}")
    # Latent attention's queries, keys and values are many times as wide as what they are made from.
    more = (
        replace(cheap, recompute_modules=f"{cheap.recompute_modules},{PROJECTIONS}")
        if shape.latent
        else cheap
    )
    for candidate in (cheap, more):
        if fits(candidate):
            return candidate
    if not fits(replace(plain, recompute="full")):
        return cheap if at_least_some else plain
    some = fewest_layers(more, "recompute_layers")
    return replace(plain, recompute="full") if some.recompute_layers == stage_layers else some


def _is_free(shape: ModelShape, plain: Layout, offloading: Layout, roofline: Roofline) -> bool:
    """Tell whether the copies to the host hide behind the forward pass."""
    layers, model = layers_of(shape, plain, roofline), whole_model(shape, plain)
    return chunk_compute(layers, offloading, model).forward == chunk_compute(layers, plain, model).forward
