"""What the errors of a job's transfers do to the job's time.

Every band is read from `Errors` with `band_factors`. The errors keep their sources, so that those which two
designs share cancel in the ratio of their times.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import exp

from rackfabric.engine.planning.plan import Plan
from rackfabric.engine.task_graph import critical_path, replayed_ends_s
from rackfabric.engine.timeline import JobRun
from rackfabric.library.band import Band, Errors, band_factors, log_of, scaled_to


def job_errors(run: JobRun, band: Band) -> Errors:
    """Return errors whose band is the job's time with every transfer at one end of its own band.

    A wait for late ranks, for new routes or for a repair is given, and so has no error.
    """
    if not run.tasks or not run.time_s:
        return {}
    saved_s, added_s, on_path_s = _at_both_ends(run, band)
    if run.other_form and (extrapolation := run.job.extrapolation):
        fewer_saved_s, fewer_added_s, _ = _at_both_ends(run.other_form, band)
        saved_s = max(saved_s + extrapolation.times * (saved_s - fewer_saved_s), 0.0)
        added_s = max(added_s + extrapolation.times * (added_s - fewer_added_s), 0.0)
    mixed = _mixed([(time_s, band.errors(plan)) for plan, time_s in on_path_s.items()])
    return scaled_to(mixed, 1 - saved_s / run.time_s, 1 + added_s / run.time_s)


def errors_of_sum(parts: Sequence[tuple[float, Errors]]) -> Errors:
    """Return the errors of a sum of times, each given with its own errors. The ends of their bands add up."""
    if not (total_s := sum(time_s for time_s, _ in parts)):
        return {}
    low, high = (
        sum(time_s * band_factors(errors)[end] for time_s, errors in parts) / total_s for end in (0, 1)
    )
    return scaled_to(_mixed(parts), low, high)


def weighted_sum(terms: Iterable[tuple[float, Errors]]) -> Errors:
    """Return the errors of a product of powers, each given as its exponent and its errors.

    The ratio of two figures has the exponents 1 and -1, so an error that both have alike drops out.
    """
    total: Errors = {}
    for exponent, errors in terms:
        for source, (first, second) in errors.items():
            first_so_far, second_so_far = total.get(source, (0.0, 0.0))
            total[source] = first_so_far + exponent * first, second_so_far + exponent * second
    return total


def _at_both_ends(run: JobRun, band: Band) -> tuple[float, float, dict[Plan, float]]:
    """Replay the tasks with every transfer at the fast end of its band, and at the slow end.

    Return the time saved, the time added, and each plan's time on the critical path at the slow end.
    """
    factors = {plan: band.factors(plan) for plan in {task.plan for task in run.tasks} if plan}
    if not factors:
        return 0.0, 0.0, {}
    fast_s, slow_s = [0.0] * len(run.tasks), [0.0] * len(run.tasks)  # what each task's time changes by
    for number, task in enumerate(run.tasks):
        if task.plan:
            (low, high), time_s = factors[task.plan], task.working_s
            fast_s[number], slow_s[number] = (low - 1) * time_s, (high - 1) * time_s
    fast_ends_s, slow_ends_s = replayed_ends_s(run, fast_s), replayed_ends_s(run, slow_s)

    on_path_s: dict[Plan, float] = defaultdict(float)
    for task in map(run.tasks.__getitem__, critical_path(run, slow_ends_s)):
        if task.plan:
            on_path_s[task.plan] += task.working_s
    end_s = run.last_task_end_s
    return max(end_s - max(fast_ends_s), 0.0), max(max(slow_ends_s) - end_s, 0.0), on_path_s


def _mixed(parts: Sequence[tuple[float, Errors]]) -> Errors:
    """Return what each source alone does to a sum of times."""
    total_s = sum(time_s for time_s, _ in parts)
    added_s: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for time_s, errors in parts:
        for source, ends in errors.items():
            for end, change in enumerate(ends):
                added_s[source][end] += time_s * (exp(change) - 1)
    return {
        source: (log_of(1 + first_s / total_s), log_of(1 + second_s / total_s))
        for source, (first_s, second_s) in added_s.items()
        if first_s or second_s
    }
