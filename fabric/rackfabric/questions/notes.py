"""What a reader must know about how a result came about."""

from collections.abc import Iterable, Sequence

from rackfabric.base.approximations import EXPLANATIONS, THRESHOLDS, Approximation
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.plan import Plan
from rackfabric.questions.curves import BenchResult, Curve
from rackfabric.questions.gains import design_notes, plans_of, protocol_notes, tuner_notes
from rackfabric.questions.job_results import SimulatedJobs
from rackfabric.topology.cluster import Fault
from rackfabric.view.words import MinorNote

_TOLD_WITH_FIGURES: tuple[Approximation, ...] = ("routing-cut-short", "tolerance", "extrapolated")


def transfer_notes(
    transfers: Sequence[BenchResult | Plan | Load], approximations: Iterable[Approximation], tolerance: float
) -> list[str]:
    """Return the notes on how some transfers were routed, and on the approximations in simulating them."""
    notes = []
    if any(transfer.relayed for transfer in transfers):
        notes.append("Some traffic is relayed through other GPUs, or takes the other network.")
    if any(transfer.borrowed for transfer in transfers):
        notes.append(
            "Some GPUs have no way out of their own, so GPUs outside the job relay for them. "
            "That uses another tenant's hardware."
        )
    if (gap := max((transfer.routing_gap for transfer in transfers), default=0.0)) > THRESHOLDS.routing_gap:
        notes.append(
            f"The search for balanced routes was cut short at this size; better ones may save {gap:.0%}."
        )
    notes += [EXPLANATIONS[name] for name in approximations if name not in _TOLD_WITH_FIGURES]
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
        "show only those rounds. Turn `extrapolate` off to simulate it whole."
    )


def stranded_notes(name: str, stranded: object) -> list[str]:
    if not stranded:
        return []
    return [
        f"The placement of {name} strands {stranded:,} working GPUs: they are in its domains, and too few in "
        "each for another whole group."
    ]


def gains_of_bench(curve: Curve) -> dict[str, str]:
    """Return the notes on why less hardware can be faster, by their mechanisms."""
    point = curve.largest_point
    return design_notes(curve.planner.cluster, [point.plan]) | tuner_notes(curve.planner, [point.job])


def gains_of_jobs(simulated: SimulatedJobs) -> dict[str, str]:
    planner, timeline = simulated.planner, simulated.timeline
    jobs = [] if timeline.faults else [run.job for run in timeline.jobs]
    return (
        design_notes(planner.cluster, plans_of(timeline))
        | tuner_notes(planner, jobs)
        | protocol_notes(timeline)
    )


def _first_stands_for_all(notes: Iterable[str]) -> list[str]:
    return [MinorNote(note) if number else note for number, note in enumerate(notes)]


def jobs_notes(simulated: SimulatedJobs, approximations: Iterable[Approximation]) -> list[str]:
    jobs, timeline, planner = simulated.results, simulated.timeline, simulated.planner
    plans = plans_of(timeline)
    rerouted = {move.load for move in timeline.sent if move.load.borrowed}
    notes = transfer_notes([*plans, *rerouted], approximations, planner.tolerance)
    notes += gains_of_jobs(simulated).values()
    notes += _first_stands_for_all(f"A fault stopped {job.stopped}" for job in jobs if job.stopped)
    too_large = []
    for job, run in zip(jobs, timeline.jobs, strict=True):
        if run.job.driver and (service := run.summary()):
            notes += [MinorNote(f"Job {job.name!r}: {text}") for text in service.input_notes]
            notes += [f"Job {job.name!r}: {text}" for text in service.warnings]
        elif job.figures.get("fits") is False:
            too_large.append(repr(job.name))
    if too_large:
        subject = "Job {} does" if len(too_large) == 1 else "Jobs {} do"
        notes.append(f"{subject.format(', '.join(too_large))} not fit in HBM.")
    notes += _first_stands_for_all(
        extrapolation_note(f"job {job.name!r}") for job in jobs if job.figures.get("extrapolated")
    )
    notes += _first_stands_for_all(
        note for job in jobs for note in stranded_notes(f"job {job.name!r}", job.figures.get("stranded_gpus"))
    )
    if not any(job.figures for job in jobs):
        notes += unused_compute_notes((*planner.cluster.faults, *timeline.faults))
    return notes
