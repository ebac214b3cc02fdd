"""What the results of training, serving and replay have in common."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

from rackfabric.base.approximations import Approximation
from rackfabric.base.units import format_size
from rackfabric.library.band import Errors
from rackfabric.view.result import Result
from rackfabric.view.table import Row
from rackfabric.workloads.llm.shape import ModelShape

# The words for each value of `limited_by` in decoding.
LIMIT_NAMES = {
    "hbm": "HBM",
    "compute": "compute",
    "network": "the network",
    "launch": "launches and the host",
}


@dataclass(frozen=True, kw_only=True)
class WorkloadResult(Result):
    """A workload's figures on a `topology` with some `software`."""

    topology: str
    software: str
    approximations: tuple[Approximation, ...]
    warnings: tuple[str, ...]

    @property
    def rows(self) -> list[Row]:
        """One flat row, without lists. `exposed_by_parallelism_s["data"]` becomes `exposed_data_s`."""
        row: Row = {}
        for name in (member.name for member in fields(self)):
            value = getattr(self, name)
            if isinstance(value, dict):
                subject, *_, unit = name.split("_")
                row |= {f"{subject}_{part}_{unit}": amount for part, amount in value.items()}
            elif not isinstance(value, tuple | list) and name != "topology":
                row[name] = value
        return [row]


class JobErrors(NamedTuple):
    """The errors behind a job's bands: those `of_time`, and those of the time that it takes for each token.

    The time of a job that serves requests is a request's mean time.
    """

    of_time: Errors
    of_token: Errors


@dataclass(frozen=True, kw_only=True)
class ModelResult(WorkloadResult):
    model: str
    errors: JobErrors = field(default=JobErrors({}, {}), repr=False, compare=False)


def model_warnings(shape: ModelShape, tokens: int, expert_skew: float) -> list[str]:
    """Warn of sequences of more `tokens` than the model takes, and of a skew that no routing can have."""
    warnings, experts = [], shape.experts
    if 0 < shape.positions < tokens:
        warnings.append(
            f"Sequences of {tokens:,} tokens are longer than the model's {shape.positions:,} learned "
            "positions."
        )
    if experts and expert_skew > (most := (experts.count / experts.per_token - 1) ** 0.5):
        warnings.append(
            f"An expert skew of {expert_skew:g} is timed as {most:.3g}, at which every token already picks "
            f"the same {experts.per_token:,} of the {experts.count:,} experts."
        )
    return warnings


def gigabytes(size_bytes: float) -> str:
    """Return a size of memory as "12.3 GB". One unit for all makes sizes easy to compare."""
    return f"{size_bytes / 1e9:,.1f} GB"


def does_not_fit(own_bytes: float, other_jobs_bytes: float, hbm_bytes: float, advice: str) -> str:
    """Return the warning for a layout that needs too much HBM. The `advice` is for one too large alone."""
    needs = f"it needs {gigabytes(own_bytes)}"
    if other_jobs_bytes:
        needs += f", beside {gigabytes(other_jobs_bytes)} of other jobs,"
    if own_bytes <= hbm_bytes:
        advice = "Give the jobs different GPUs, or run them one after another."
    return (
        f"This layout does not fit: {needs} on a GPU with {format_size(hbm_bytes)} of HBM, and is timed as "
        f"if it did. {advice}"
    )
