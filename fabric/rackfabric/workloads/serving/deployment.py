"""A model on its pools of GPUs, and what its results have in common under every kind of load."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import Exchange, PlacedJob
from rackfabric.library.band import Errors, band_factors
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.band import ModelKernels, model_errors
from rackfabric.workloads.llm.passes import Pass, TaskWriter, in_sequence, transfer_ops
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import ServeOptions
from rackfabric.workloads.results import ModelResult, does_not_fit, model_warnings
from rackfabric.workloads.serving.disturbance import GroupSets, split_by_disturbance
from rackfabric.workloads.serving.layout import choose_pools
from rackfabric.workloads.serving.replicas import ReplicaGroups

_LAYOUT_FIELDS = (
    "tp",
    "ep",
    "expert_tp",
    "pp",
    "precision",
    "cache_precision",
    "dispatcher",
    "prefill_dispatcher",
)


class Latency(NamedTuple):
    """A time with the ends of its error band."""

    time_s: float
    low_s: float
    high_s: float


@dataclass(frozen=True, kw_only=True)
class DeploymentResult(ModelResult):
    """The `_low_s` and `_high_s` figures are the ends of the error bands.

    `serve` also runs the same layout with no faults, and with the other software. `healthy_time_s` and
    `other_software_time_s` are their times per token.
    """

    tp: int
    ep: int
    expert_tp: int
    pp: int
    precision: str
    cache_precision: str
    dispatcher: str
    prefill_dispatcher: str
    prefill_tp: int
    prefill_ep: int
    decode_gpus: int
    prefill_gpus: int
    idle_gpus: int
    fits: bool
    time_per_token_s: float
    time_per_token_low_s: float
    time_per_token_high_s: float
    time_to_first_token_s: float
    time_to_first_token_low_s: float
    time_to_first_token_high_s: float
    healthy_time_s: float | None = None
    healthy_time_to_first_token_s: float | None = None
    other_software_time_s: float | None = field(default=None, compare=False)

    @property
    def first_token(self) -> Latency:
        band_s = self.time_to_first_token_low_s, self.time_to_first_token_high_s
        return Latency(self.time_to_first_token_s, *band_s)

    @property
    def later_token(self) -> Latency:
        band_s = self.time_per_token_low_s, self.time_per_token_high_s
        return Latency(self.time_per_token_s, *band_s)

    @property
    def layout(self) -> str:
        """The layout of both pools in a few words."""
        decode = _degrees_in_words(self.tp, self.ep, self.dispatcher, self.pp)
        if not self.prefill_gpus:
            return decode
        prefill = _degrees_in_words(self.prefill_tp, self.prefill_ep, self.prefill_dispatcher, self.pp)
        return (
            f"prefill on {self.prefill_gpus:,} with {prefill}, decode on {self.decode_gpus:,} with {decode}"
        )


def _degrees_in_words(tp: int, ep: int, dispatcher: str, pp: int) -> str:
    others = [words for words, size in ((f"EP {ep} ({dispatcher})", ep), (f"PP {pp}", pp)) if size > 1]
    return " ".join([f"TP {tp}", *others])


@dataclass(frozen=True, eq=False)
class Deployment:
    """A model in a checked layout on a site. If prefill has no pool of its own, both are the same object."""

    site: JobSite
    prefill: ReplicaGroups
    decode: ReplicaGroups

    @classmethod
    def of(cls, site: JobSite, shape: ModelShape, options: ServeOptions) -> "Deployment":
        return cls(site, *choose_pools(site, shape, options))

    @property
    def has_prefill_pool(self) -> bool:
        return self.prefill is not self.decode

    @property
    def prefill_pool_fits(self) -> bool:
        """Whether a pool for prefill, if there is one, holds its weights and one prompt's cache."""
        return not self.has_prefill_pool or self.prefill.max_batch > 0

    @cached_property
    def sets(self) -> dict[ReplicaGroups, GroupSets]:
        """Each pool's groups, split by the faults and the other jobs of the site."""
        pools = dict.fromkeys((self.prefill, self.decode))
        return {pool: split_by_disturbance(pool, self.site, self.has_prefill_pool) for pool in pools}

    def on(self, cluster: Cluster) -> "Deployment":
        """Return the same pools with no other job, under other faults or other software."""
        return replace(self, site=JobSite(cluster, self.site.gpus, sharing=self.site.sharing))

    @cached_property
    def healthy(self) -> tuple["Deployment", Planner]:
        """The same pools with no fault and no other job, and a planner for them."""
        cluster = self.site.cluster.without_faults()
        return self.on(cluster), Planner(cluster, self.site.sharing)

    @cached_property
    def working_ranks(self) -> Ints:
        return np.union1d(self.prefill.ranks, self.decode.ranks)

    def job(self, writer: TaskWriter) -> PlacedJob:
        return PlacedJob("", self.site.gpus, [*writer.tasks], working_ranks=self.working_ranks)

    def cache_pairs(self, count: int) -> Ints:
        """Return two rows: `count` prefill replicas, and a decode replica for each, spread evenly."""
        replicas = np.array([[len(self.prefill.replicas)], [len(self.decode.replicas)]])
        pairs: Ints = np.arange(count) * replicas // count
        return pairs

    def cache_transfer(self, pairs: Ints, size_bytes: float) -> Pass:
        """Return the transfer of a cache between each pair of replicas. Each receiver's GPU gets the size."""
        flows = max(self.prefill.layout.tp, self.decode.layout.tp)
        source, target = (
            pool.replicas[chosen][:, np.arange(flows) * pool.layout.tp // flows]
            for pool, chosen in zip((self.prefill, self.decode), pairs, strict=True)
        )
        work = Exchange(Pairs.of(source, target, self.decode.layout.tp / flows), size_bytes, lockstep=True)
        return in_sequence(transfer_ops("cache", "KV cache transfer", [work]))

    def token_errors(self, batch: float, context: float, token_s: float, kind: str) -> Errors:
        """Return the errors of a figure of decoding, where a token takes `token_s` in all."""
        decode = self.decode
        kernels_s = decode.decode_time(batch, context).time_s / decode.layout.tokens_a_step
        kernels = ModelKernels(
            decode.shape,
            (decode.layout, batch, context),
            lambda gpu: decode.on(gpu).decode_time(batch, context).time_s,
        )
        return model_errors(self.site.cluster, kind, kernels, 1 - kernels_s / token_s)

    def first_token_errors(self, tokens: float) -> Errors:
        prefill = self.prefill
        kernels = ModelKernels(
            prefill.shape, (prefill.layout, tokens), lambda gpu: prefill.on(gpu).prefill_time(tokens).time_s
        )
        return model_errors(self.site.cluster, "time to first token", kernels, 0.0)

    def figures(self, first_s: float, of_first: Errors, token_s: float, of_token: Errors) -> dict[str, Any]:
        """Return the fields of a `DeploymentResult`, except `fits`, errors, approximations and warnings."""
        cluster, first_band, token_band = self.site.cluster, band_factors(of_first), band_factors(of_token)
        return {
            "model": self.decode.shape.name,
            "topology": cluster.name,
            "software": cluster.settings.software,
            **{name: getattr(self.decode.layout, name) for name in _LAYOUT_FIELDS},
            "prefill_tp": self.prefill.layout.tp,
            "prefill_ep": self.prefill.layout.ep,
            "decode_gpus": len(self.decode.ranks),
            "prefill_gpus": len(self.working_ranks) - len(self.decode.ranks),
            "idle_gpus": len(self.site.gpus) - len(self.working_ranks),
            "time_per_token_s": token_s,
            "time_per_token_low_s": token_band[0] * token_s,
            "time_per_token_high_s": token_band[1] * token_s,
            "time_to_first_token_s": first_s,
            "time_to_first_token_low_s": first_band[0] * first_s,
            "time_to_first_token_high_s": first_band[1] * first_s,
        }

    def layout_warnings(self) -> list[str]:
        """Return the warnings that hold under any load."""
        shape, layout, warnings = self.decode.shape, self.decode.layout, []
        if not self.prefill_pool_fits:
            advice = "That is in the prefill pool: raise prefill_tp or prefill_ep."
            warnings.append(
                does_not_fit(self.prefill.memory_bytes(1), 0, self.prefill.roofline.hbm_bytes, advice)
            )
        if layout.precision == "fp4" and not self.site.cluster.settings.gpu.fp4_flops:
            warnings.append(
                "This GPU has no FP4 arithmetic: the weights are read as FP4, and multiplied in BF16."
            )
        if shape.experts and (spare := -shape.experts.count % layout.expert_parts):
            warnings.append(
                f"{shape.experts.count} experts do not divide by ep {layout.expert_parts}: the {spare} "
                "spare places hold copies of experts, which are taken to even out the load."
            )
        if layout.overlap and layout.group_gpus == 1:
            warnings.append(
                "Overlap changes nothing here: with tp and ep of 1 there are no transfers to hide."
            )
        if shape.unknown_quantization:
            warnings.append(
                "The config's quantization_config is not modelled: the weights are timed as "
                f"{layout.precision.upper()}, which the precision option sets."
            )
        return warnings + model_warnings(shape, layout.context, layout.expert_skew)
