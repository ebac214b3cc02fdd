"""What a training step reports."""

from dataclasses import dataclass
from typing import Any

from rackfabric.base.options.declare import declared_in
from rackfabric.results import Result, Row, flat_row
from rackfabric.workloads.llm.options import TrainOptions


@dataclass(frozen=True)
class TrainResult(Result):
    """One step. `step_time_s` is `compute_s + interference_s + exposed_communication_s + bubble_s`.

    `interference_s` is the compute lost to collectives on compute units. `mfu` and
    `tokens_per_s_per_gpu` count the `gpus` in the layout; `idle_gpus` are the rest of those on offer, and
    `mfu_with_idle` counts them too. Memory is that of the fullest GPU. A step is `extrapolated` if
    only its first rounds of micro-batches were simulated. `stranded_gpus` are free and working, in the job's
    racks, and too few there for another whole group. Nine measured steps in ten should lie between
    `step_time_low_s` and `step_time_high_s`. An option that was left out and does not apply is 0 or empty.
    """

    model: str
    topology: str
    parameters: int
    active_parameters: int
    gpus: int
    idle_gpus: int
    tp: int
    pp: int
    cp: int
    ep: int
    dp: int
    seq_len: int
    global_batch: int
    micro_batch: int
    micro_batches: int
    interleave: int
    recompute: str
    zero: int
    precision: str
    sequence_parallel: bool
    data_mover: str
    step_time_s: float
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    model_flops_per_step: float
    mfu: float
    mfu_with_idle: float
    mfu_convention: str
    compute_s: float
    interference_s: float
    bubble_s: float
    bubble_fraction: float
    exposed_communication_s: float
    exposed_by_parallelism_s: dict[str, float]
    memory_bytes_per_gpu: float
    memory_by_use_bytes: dict[str, float]
    hbm_bytes: float
    fits: bool
    warnings: tuple[str, ...]
    extrapolated: bool = False
    stranded_gpus: int = 0
    software: str = ""
    step_time_low_s: float = 0.0
    step_time_high_s: float = 0.0
    expert_tp: int = 0
    recompute_modules: str = ""
    recompute_layers: int = 0
    offload_layers: int = 0
    fsdp: int = 0
    reshard: str = "auto"
    gradient_precision: str = "bf16"
    overlap_experts: bool = False
    expert_skew: float = 0.0
    framework: str = ""

    @property
    def options(self) -> dict[str, Any]:
        """The options with which `train` repeats this step."""
        return {
            name: getattr(self, name)
            for name in declared_in(TrainOptions)
            if getattr(self, name, None) not in (None, 0, "") or name in ("zero", "sequence_parallel")
        }

    @property
    def rows(self) -> list[Row]:
        return [flat_row(self)]
