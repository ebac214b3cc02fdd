"""Time a language model's inference: a prompt's prefill, its cache's transfer, and decoding."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import simulate
from rackfabric.engine.timeline import JobRun
from rackfabric.jobs.tasks import Job
from rackfabric.llm.models import ModelSource, read_model
from rackfabric.llm.passes import After, Pass, Script, slowest
from rackfabric.llm.roofline import Roofline
from rackfabric.llm.serving import servers
from rackfabric.llm.serving.layout import ServeOptions, settle_serving
from rackfabric.llm.serving.servers import ServeLayout, Servers
from rackfabric.llm.shape import ModelShape
from rackfabric.topology.cluster import Cluster
from rackfabric.units import format_size

_PREFILL, _DECODE = 0, 1  # processors
_LARGEST_ON_CURVE = 1 << 14


@dataclass(frozen=True)
class DecodePoint:
    """Decoding at one batch size. `time_per_token_s` is `compute_s + hbm_s + network_s + launch_s`.

    Those are the kernels that arithmetic bounds, the kernels that HBM bounds, what transfers add, and the
    kernels' fixed costs. `limited_by` names the largest of the first three. `tokens_per_s_per_gpu` counts
    the decode GPUs in use.
    """

    batch: int
    time_per_token_s: float
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    compute_s: float
    hbm_s: float
    network_s: float
    launch_s: float
    limited_by: str
    fits: bool


@dataclass(frozen=True)
class ServeResult(DecodePoint):
    """A deployment at its own batch size, and as `curve` at sizes up to the largest that fits.

    `time_to_first_token_s` is `prefill_s + kv_transfer_s`, with no queue. Memory is a decode GPU's.
    """

    model: str
    topology: str
    parameters: int
    active_parameters: int
    decode_gpus: int
    prefill_gpus: int
    idle_gpus: int
    replicas: int
    tp: int
    ep: int
    context: int
    precision: str
    cache_precision: str
    overlap: bool
    data_mover: str
    time_to_first_token_s: float
    prefill_s: float
    prefill_tokens_per_s_per_gpu: float
    kv_transfer_s: float
    kv_transfer_bytes: float
    weight_bytes_per_gpu: float
    kv_cache_bytes_per_gpu: float
    memory_bytes_per_gpu: float
    hbm_bytes: float
    max_batch: int
    warnings: tuple[str, ...]
    curve: tuple[DecodePoint, ...] = ()


def serve(
    cluster: Cluster,
    model: ModelSource,
    *,
    tp: int | None = None,
    ep: int | None = None,
    batch: int | None = None,
    context: int | None = None,
    precision: str | None = None,
    cache_precision: str = "bf16",
    prefill_racks: int = 0,
    overlap: bool = False,
    ranks: int | None = None,
    sharing: str = "auto",
) -> ServeResult:
    """Simulate serving `model`: a shipped name, a config.json, or a config's keys.

    A replica of `tp` GPUs decodes `batch` sequences (64, or as many as fit) of `context` tokens (4,096),
    and `ep` replicas share the experts. Left out, `tp` and `ep` are the least that fit with the experts
    over a whole rack. The first `prefill_racks` racks only prefill, and send each cache on. `overlap` runs
    one half of the batch's transfers beside the other half's compute.

    >>> from rackfabric import load_cluster
    >>> serve(load_cluster("helios"), "deepseek-v3", ep=64).idle_gpus
    8
    """
    options = ServeOptions(tp, ep, batch, context, precision, cache_precision, prefill_racks, overlap)
    deployment = Deployment.settled(cluster, cluster.spread_ranks(ranks), read_model(model), options)
    return deployment.alone(Planner(cluster, sharing))


@dataclass(frozen=True)
class Request:
    """A job that prefills, hands over and decodes `tokens` tokens, with the tasks that end the first two."""

    job: Job
    prefilled: After
    handed_over: After
    tokens: int


@dataclass(frozen=True, eq=False)
class Deployment:
    """A model in a checked layout, rank r on `gpus[r]`. Without prefill racks, the two pools are one."""

    cluster: Cluster
    gpus: Ints
    prefill: Servers
    decode: Servers
    offered_gpus: int

    @classmethod
    def settled(cls, cluster: Cluster, gpus: Ints, shape: ModelShape, options: ServeOptions) -> "Deployment":
        layout, pools = settle_serving(cluster, cluster.domain[gpus], shape, options)
        roofline = Roofline(cluster.settings.gpu, layout.precision, cluster.ideal)
        # A dead GPU that the layout leaves idle is no part of the job, and so does not stop it.
        kept = np.union1d(np.concatenate(pools), np.flatnonzero(cluster.compute_health[gpus]))
        decode = Servers(shape, layout, roofline, kept.searchsorted(pools.decode), cluster.domain[gpus[kept]])
        prefill = replace(decode, ranks=kept.searchsorted(pools.prefill)) if options.prefill_racks else decode
        return cls(cluster, gpus[kept], prefill, decode, len(gpus))

    @property
    def layout(self) -> ServeLayout:
        return self.decode.layout

    @cached_property
    def _speeds(self) -> dict[int, float]:
        return slowest(
            [self.cluster.compute_health[self.gpus[pool.ranks]] for pool in (self.prefill, self.decode)]
        )

    @cached_property
    def _max_batch(self) -> int:
        return servers.most_sequences(self.decode.shape, self.layout, self.decode.roofline.hbm_bytes)

    def _script(self, name: str) -> Script:
        return Script(Job(name, self.gpus), self.decode.roofline.collective_share, self._speeds)

    def _play(self, script: Script, beats: Pass, tokens: int, after: After, processor: int) -> After:
        if not self.decode.overlaps(tokens):
            return script.play(beats, after, processor)
        return script.play(beats[:1], after, processor) + script.play(
            beats[1:], after, processor, beside=True
        )

    def request(self, name: str, tokens: int = 1) -> Request:
        script, layout = self._script(name), self.layout
        prefilled = handed_over = self._play(script, self.prefill.prefill(), layout.context, (), _PREFILL)
        if self.prefill is not self.decode:
            handed_over = script.play(servers.cache_transfer(self.prefill, self.decode), prefilled, _PREFILL)
        step, after = self.decode.decode(layout.batch), handed_over
        for _ in range(tokens):
            after = self._play(script, step, layout.batch, after, _DECODE)
        return Request(script.job, prefilled, handed_over, tokens)

    def alone(self, planner: Planner) -> ServeResult:
        """Simulate a request and the curve with the cluster to itself."""
        request = self.request("serve")
        result = self.result(request, simulate(planner, [request.job]).jobs)
        most = min(self._max_batch, _LARGEST_ON_CURVE)
        doublings = (1 << n for n in range(most.bit_length()))
        curve = []
        for batch in sorted({*doublings, most or 1, self.layout.batch}):
            script = self._script("serve")
            self._play(script, self.decode.decode(batch), batch, (), _DECODE)
            curve.append(self._point(batch, simulate(planner, [script.job]).end_s))
        return replace(
            result, curve=tuple(curve), idle_gpus=result.idle_gpus + self.cluster.gpus - self.offered_gpus
        )

    def _point(self, batch: int, step_s: float) -> DecodePoint:
        cost = 1 / self._speeds.get(_DECODE, 1.0) * self.decode.decode_cost(batch)
        network_s = step_s - cost.time_s if step_s > cost.time_s * (1 + 1e-9) else 0.0
        parts_s = {"compute": cost.compute_s, "hbm": cost.hbm_s, "network": network_s}
        # Groups do not wait for each other, so a slow GPU holds back only its own.
        health = (
            self.cluster.compute_health[self.gpus[self.decode.ranks]]
            .reshape(-1, self.layout.group)
            .min(axis=1)
        )
        saved_s = cost.time_s * (1 - health.min() / health) * (not self.decode.overlaps(batch))
        tokens_per_s = batch * self.layout.ep * float(np.sum(1 / (step_s - saved_s)))
        return DecodePoint(
            batch=batch,
            time_per_token_s=step_s,
            tokens_per_s=tokens_per_s,
            tokens_per_s_per_gpu=tokens_per_s / len(self.decode.ranks),
            tokens_per_s_per_user=1 / step_s,
            compute_s=cost.compute_s,
            hbm_s=cost.hbm_s,
            network_s=network_s,
            launch_s=cost.launch_s,
            limited_by=max(parts_s, key=parts_s.__getitem__),
            fits=batch <= self._max_batch,
        )

    def result(self, request: Request, rounds: Sequence[JobRun]) -> ServeResult:
        """Return the figures of the mean of a request's runs."""
        shape, layout, apart = self.decode.shape, self.layout, self.prefill is not self.decode
        prefill_s, first_s = (
            fmean(max(run.tasks[number].end_s for number in tasks) - run.start_s for run in rounds)
            for tasks in (request.prefilled, request.handed_over)
        )
        decode_s = fmean(run.end_s - run.start_s for run in rounds) - first_s
        weights, cache = servers.weight_bytes(shape, layout), servers.sequence_cache_bytes(shape, layout)
        return ServeResult(
            **asdict(self._point(layout.batch, decode_s / request.tokens)),
            **{key: value for key, value in asdict(layout).items() if key != "batch"},
            model=shape.name,
            topology=self.cluster.name,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            decode_gpus=len(self.decode.ranks),
            prefill_gpus=len(self.prefill.ranks) * apart,
            idle_gpus=self.offered_gpus - len(self.decode.ranks) - len(self.prefill.ranks) * apart,
            replicas=len(self.decode.replicas),
            data_mover=self.cluster.settings.gpu.data_mover,
            time_to_first_token_s=first_s,
            prefill_s=prefill_s,
            prefill_tokens_per_s_per_gpu=layout.context / layout.tp / prefill_s,
            kv_transfer_s=first_s - prefill_s,
            kv_transfer_bytes=cache * layout.tp * apart,
            weight_bytes_per_gpu=weights,
            kv_cache_bytes_per_gpu=cache * layout.batch,
            memory_bytes_per_gpu=weights + cache * layout.batch,
            hbm_bytes=self.decode.roofline.hbm_bytes,
            max_batch=self._max_batch,
            warnings=tuple(self._warnings(weights + cache * layout.batch)),
        )

    def _warnings(self, memory_bytes: float) -> list[str]:
        shape, layout, warnings = self.decode.shape, self.layout, []
        if layout.batch > self._max_batch:
            advice = f"A batch of {self._max_batch:,} fits." if self._max_batch else "Use more GPUs for it."
            warnings.append(
                f"This layout does not fit: it needs {memory_bytes / 1e9:,.1f} GB on a GPU with "
                f"{format_size(self.decode.roofline.hbm_bytes)} of HBM, and is timed as if it did. {advice}"
            )
        if shape.experts and (spare := -shape.experts.count % layout.ep):
            warnings.append(
                f"{shape.experts.count} experts do not divide by ep {layout.ep}: the {spare} spare places "
                "hold copies of experts, which are taken to even out the load."
            )
        if layout.overlap and layout.group == 1:
            warnings.append(
                "Overlap changes nothing here: with tp and ep of 1 there are no transfers to hide."
            )
        if shape.unknown_quantization:
            warnings.append(
                "The config's quantization_config is not modelled: the weights are timed as "
                f"{layout.precision.upper()}, which the precision option sets."
            )
        if 0 < shape.positions < layout.context:
            warnings.append(
                f"A context of {layout.context:,} tokens is longer than the model's "
                f"{shape.positions:,} learned positions."
            )
        return warnings
