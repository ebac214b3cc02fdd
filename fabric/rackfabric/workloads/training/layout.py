"""How a training job is divided among its GPUs, and the checks that it divides evenly."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import gcd, lcm
from typing import Any

import numpy as np

from rackfabric.base.arrays import Bools, Ints
from rackfabric.base.errors import InputError, choose, note
from rackfabric.workloads.llm.experts import usual_dispatcher
from rackfabric.workloads.llm.parallelism import (
    check_expert_parallel,
    check_has_experts,
    check_tensor_parallel,
)
from rackfabric.workloads.llm.roofline import timed_precision
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import DEFAULT_SEQ_LEN, MODULES, TrainOptions

# From Megatron-LM's training/arguments.py at d98e8a64, and torchtitan's config_manager.py at 9dec370a.
_FRAMEWORK_DEFAULTS = {
    "megatron": {"gradient_precision": "fp32", "gather_precision": "bf16"},
    "torchtitan": {"gradient_precision": "fp32"},
}


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The values of the training options, which a layout holds and its result repeats.

    An `expert_tp` of 0 means `tp`, and an `fsdp` of 0 means all replicas.
    """

    gpus: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int = 0
    seq_len: int
    global_batch: int
    micro_batch: int = 1
    interleave: int = 1
    recompute: str = "none"
    recompute_layers: int = 0
    offload_layers: int = 0
    zero: int = 1
    fsdp: int = 0
    reshard: str = "auto"
    precision: str = "bf16"
    gradient_precision: str = "bf16"
    gather_precision: str = "fp8"
    overlap_experts: bool = False
    expert_skew: float = 0.0
    dispatcher: str = ""
    domain_limit: int = 0
    framework: str = ""
    sequence_parallel: bool = True


@dataclass(frozen=True, kw_only=True)
class TrainLayout(TrainSettings):
    """How a model is trained on some GPUs.

    As in Megatron-LM, a stage's ranks are divided in two ways: into tensor x context x data groups for
    attention, and into expert-tensor x expert x expert-data groups for experts. The first of each holds
    neighbouring ranks.
    """

    recompute_modules: tuple[str, ...] = ()
    extrapolate: bool = True

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp * self.cp)

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.dp * self.micro_batch)

    @property
    def tokens(self) -> float:
        """The tokens of a micro-batch that one tensor-parallel group holds."""
        return self.micro_batch * self.seq_len / self.cp

    @property
    def etp(self) -> int:
        """The tensor parallelism within an expert."""
        return self.expert_tp or self.tp

    @property
    def group_gpus(self) -> int:
        """The fewest consecutive ranks that hold whole tensor, context and expert groups."""
        return lcm(self.tp * self.cp, self.etp * self.ep)

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """How many consecutive ranks hold a tensor group, a context group, an expert group and a stage."""
        return self.tp, self.tp * self.cp, self.group_gpus, self.gpus // self.pp

    @property
    def gathers_every_pass(self) -> bool:
        return bool(gathers_every_pass(self.zero, self.reshard, self.pp))

    @property
    def scheduled_zero(self) -> int:
        """ZeRO 3 that keeps its gathered weights has the traffic of ZeRO 2."""
        return 2 if self.zero == 3 and not self.gathers_every_pass else self.zero

    def stage_layers(self, shape: ModelShape) -> int:
        """Return the number of layers of the largest stage."""
        return -(-shape.layers // self.pp)

    def offloaded_share(self, shape: ModelShape) -> float:
        """Return the share of the layers whose activations are kept on the host."""
        return min(self.offload_layers / self.stage_layers(shape), 1.0)

    def recomputed_share(self, shape: ModelShape) -> float:
        """Return the share of the layers whose whole forward pass is done again."""
        return 1.0 if self.recompute == "full" else min(self.recompute_layers / self.stage_layers(shape), 1.0)

    @property
    def shards(self) -> int:
        """The GPUs over which ZeRO shards a weight's state. Context-parallel ranks hold equal weights too."""
        return (self.fsdp or self.dp) * self.cp

    @property
    def expert_shards(self) -> int:
        """The same for an expert's weights."""
        group = self.etp * self.ep
        return gcd(self.gpus // self.pp // group, max(self.shards * self.tp // group, 1))

    def ranks_of(self, stage: int) -> Ints:
        size = self.gpus // self.pp
        return np.arange(stage * size, (stage + 1) * size)

    def groups(self, stage: int, kind: str) -> Ints:
        """Return a row of ranks for each of a stage's groups of this kind.

        GPUs in a group of "shards" hold different shards of the same weights, and "copies" the same shard.
        """
        experts, shards, expert_shards = self.etp * self.ep, self.shards, self.expert_shards
        stage_size = self.gpus // self.pp
        size, stride = {
            "tensor": (self.tp, 1),
            "context": (self.cp, self.tp),
            "expert tensor": (self.etp, 1),
            "expert": (self.ep, self.etp),
            "shards": (shards, self.tp),
            "copies": (stage_size // (shards * self.tp), shards * self.tp),
            "expert shards": (expert_shards, experts),
            "expert copies": (stage_size // (expert_shards * experts), expert_shards * experts),
        }[kind]
        return self.ranks_of(stage).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)


def gathers_every_pass(zero: int, reshard: str, pp: int | Ints) -> bool | Bools:
    return zero == 3 and (reshard == "always" or (reshard == "auto" and pp == 1))


def given_layout(options: TrainOptions, shape: ModelShape, gpus: int) -> TrainLayout:
    """Return the layout with the simplest default for each option left out. It is not yet checked."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given = _FRAMEWORK_DEFAULTS.get(given.get("framework", "").partition("-")[0], {}) | given
    given.setdefault("seq_len", shape.positions or DEFAULT_SEQ_LEN)
    given.setdefault("global_batch", gpus * given.get("micro_batch", 1))
    given.setdefault("zero", 3 if "fsdp" in given else 1)
    if shape.experts:
        given.setdefault("dispatcher", usual_dispatcher(given.get("framework", "")))
    given["precision"] = timed_precision(options["precision"])
    if given["precision"] != "fp8":
        if options["gather_precision"] == "fp8":
            note(f"gather_precision is for fp8 runs. A run in {options['precision']} gathers bf16 weights.")
        given["gather_precision"] = "bf16"
    if modules := given.pop("recompute_modules", None):
        chosen = {choose("module", name.strip(), MODULES) for name in str(modules).split(",")}
        given["recompute_modules"] = tuple(name for name in MODULES if name in chosen)
    if leaves_recompute_open(options):
        given["recompute"] = "none"
    elif given.setdefault("recompute", "partial") != "partial" and (modules or options["recompute_layers"]):
        raise InputError("recompute_modules and recompute_layers are kinds of partial. Leave recompute out.")
    return TrainLayout(gpus=gpus, **given)


def gives_parallelism(options: TrainOptions) -> bool:
    return bool(options["tp"] or options["pp"] or options["cp"] or options["ep"])


def leaves_recompute_open(options: TrainOptions) -> bool:
    is_listed = options["recompute_modules"] or options["recompute_layers"]
    return options["recompute"] in (None, "auto", "partial") and not is_listed


def split_layers(layers: int, chunks: int) -> list[range]:
    """Return each chunk's layers. If they do not divide, the ends, which hold the embeddings, get fewer."""
    sizes = [-(-layers // chunks)] * chunks
    for chunk in [chunks - 1, 0, *range(chunks - 2, 0, -1)][: sum(sizes) - layers]:
        sizes[chunk] -= 1
    return [range(*edges) for edges in pairwise(accumulate(sizes, initial=0))]


def check_layout(shape: ModelShape, layout: TrainLayout) -> None:
    """Raise InputError unless the layout divides the model, the GPUs and the batch evenly."""
    check_divides_model(shape, layout)
    replica = layout.tp * layout.pp * layout.cp
    if layout.gpus % replica:
        raise InputError(
            f"tp x pp x cp is {layout.tp} x {layout.pp} x {layout.cp} = {replica:,}, which does not divide "
            f"{layout.gpus:,} GPUs. {_advice_on_ranks(layout)}"
        )
    if (layout.gpus // layout.pp) % (layout.etp * layout.ep):
        folding = " With --expert-tp 1, experts fold over the tensor groups." if layout.etp > 1 else ""
        raise InputError(
            f"expert_tp x ep is {layout.etp} x {layout.ep}, which does not divide a stage's "
            f"{layout.gpus // layout.pp:,} GPUs. {_advice_on_ranks(layout)}{folding}"
        )
    if layout.fsdp and (layout.dp % layout.fsdp or not layout.zero):
        raise InputError(
            f"fsdp is {layout.fsdp:,}. It must divide the {layout.dp:,} data-parallel replicas, and "
            "zero must be 1 or more."
        )
    if layout.global_batch % (step := layout.dp * layout.micro_batch):
        below = layout.global_batch // step * step
        raise InputError(
            f"the global batch of {layout.global_batch:,} does not divide into micro-batches of "
            f"{layout.micro_batch} on {layout.dp:,} data-parallel replicas. "
            f"Use a multiple of {step}, such as {f'{below} or ' if below else ''}{below + step}."
        )
    _check_options_apply(shape, layout)


def is_valid(shape: ModelShape, layout: TrainLayout) -> bool:
    try:
        check_layout(shape, layout)
    except InputError:
        return False
    return True


def _check_options_apply(shape: ModelShape, layout: TrainLayout) -> None:
    stage_layers = layout.stage_layers(shape)
    for name in ("recompute_layers", "offload_layers"):
        if (layers := getattr(layout, name)) > stage_layers:
            raise InputError(f"{name} is {layers:,}, and a stage has {stage_layers} layers. Lower it.")
    if layout.overlap_experts and layout.micro_batches == 1:
        raise InputError(
            "overlap_experts needs another micro-batch to compute, and each replica has only one. Raise "
            "global_batch, or leave overlap_experts out."
        )


def check_divides_model(shape: ModelShape, layout: TrainLayout) -> None:
    check_tensor_parallel(shape, layout.tp)
    check_has_experts(
        shape,
        layout.ep,
        expert_tp=layout.expert_tp,
        expert_skew=layout.expert_skew,
        dispatcher=layout.dispatcher,
        domain_limit=layout.domain_limit,
        overlap_experts=layout.overlap_experts,
    )
    check_expert_parallel(shape, layout.ep)
    if layout.interleave > 1 and layout.pp == 1:
        raise InputError(
            f"interleave is {layout.interleave}, but pp is 1. Raise pp, or leave interleave out."
        )
    # When interleaved, the embedding and the output layer may each be a chunk of their own.
    if layout.pp > shape.layers or layout.pp * layout.interleave > shape.layers + 2:
        raise InputError(
            f"pp x interleave is {layout.pp} x {layout.interleave}, too many for the {shape.layers} layers "
            f"of {shape.name}. Lower one of them."
        )
    if layout.seq_len % layout.cp:
        raise InputError(
            f"cp is {layout.cp}, which does not divide the sequence length of {layout.seq_len:,}. Change one."
        )


def megatron_objection(layout: TrainLayout) -> str | None:
    """Return why Megatron-LM's interleaved schedule would refuse a layout, if it would."""
    if layout.interleave > 1 and layout.micro_batches % layout.pp:
        return f"its {layout.micro_batches:,} micro-batches are not a multiple of its {layout.pp} stages"
    return None


def _advice_on_ranks(layout: TrainLayout) -> str:
    unit = layout.group_gpus * layout.pp
    if unit > layout.gpus:
        return f"This layout needs a multiple of {unit:,} GPUs: add GPUs, or lower it."
    return (
        f"Change the layout, leave some GPUs idle with --ranks {layout.gpus // unit * unit}, or try --search."
    )
