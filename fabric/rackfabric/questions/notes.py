"""What a reader must know about how a result came about."""

from collections.abc import Iterable, Sequence
from typing import Any

from rackfabric.engine.timeline import Timeline
from rackfabric.questions.job_results import JobResult
from rackfabric.topology.cluster import Fault

_NOTABLE_GAP = 0.05


def transfer_notes(transfers: Sequence[Any], tolerance: float) -> list[str]:
    """Return the notes on some results, plans or loads."""
    notes = []
    if any(transfer.relayed for transfer in transfers):
        notes.append("Some traffic is relayed through other GPUs, or takes the other network.")
    if any(transfer.borrowed for transfer in transfers):
        notes.append(
            "Some GPUs have no way out of their own, so GPUs outside the job relay for them. "
            "That uses another tenant's hardware."
        )
    if (gap := max((transfer.routing_gap for transfer in transfers), default=0.0)) > _NOTABLE_GAP:
        notes.append(
            f"The search for balanced routes was cut short at this size; better ones may save {gap:.0%}."
        )
    if any(transfer.estimated for transfer in transfers):
        notes.append("ECMP collisions are estimated statistically at this size, not hashed path by path.")
    if tolerance > 0:
        notes.append(f"Fair sharing is approximate, with tolerance {tolerance:g}.")
    return notes


def unused_compute_notes(faults: Iterable[Fault]) -> list[str]:
    """Return the note for a run with no model's kernels, if a fault slows only arithmetic."""
    if not any(fault.parts.compute_only and fault.factor for fault in faults):
        return []
    return [
        "A slow `compute` changes nothing here: it slows a model's kernels, not transfers or plain delays."
    ]


def extrapolation_note(name: str) -> str:
    return (
        f"The step of {name} is extrapolated from its first rounds of micro-batches, and its trace and plots "
        "show only three rounds. Turn `extrapolate` off to simulate it whole."
    )


def stranded_notes(name: str, stranded: object) -> list[str]:
    if not stranded:
        return []
    return [
        f"The placement of {name} strands {stranded:,} working GPUs: they are in its racks, and too few in "
        "each for another whole group."
    ]


def run_notes(
    jobs: Sequence[JobResult], timeline: Timeline, standing_faults: Sequence[Fault], tolerance: float
) -> list[str]:
    plans = {run.plan for job in timeline.jobs for run in job.tasks if run.plan}
    notes = transfer_notes([*plans, *{move.load for move in timeline.sent if move.load.borrowed}], tolerance)
    has_paced = any(phase.transfer_s and not phase.fair for plan in plans for phase in plan.phases)
    if has_paced and any(job.slowdown > 1 + 1e-9 for job in jobs):
        notes.append(
            "A pipelined or paced transfer competes with others as one weighted flow, which is approximate."
        )
    notes += [f"Job {job.name!r} does not fit in HBM." for job in jobs if job.figures.get("fits") is False]
    notes += [extrapolation_note(f"job {job.name!r}") for job in jobs if job.figures.get("extrapolated")]
    for job in jobs:
        notes += stranded_notes(f"job {job.name!r}", job.figures.get("stranded_gpus"))
    if not any(job.figures for job in jobs):
        notes += unused_compute_notes((*standing_faults, *timeline.faults))
    return notes
