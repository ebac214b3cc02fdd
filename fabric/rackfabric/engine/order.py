"""Check that a job's tasks can all start."""

from graphlib import CycleError, TopologicalSorter

from rackfabric.base.errors import NoAnswerError
from rackfabric.jobs.tasks import PlacedJob


def check_no_cycle(job: PlacedJob, first: int = 0) -> None:
    """Raise NoAnswerError, naming the steps, if any from number `first` on wait for one another."""
    if all(before < number for number, task in enumerate(job.tasks[first:], first) for before in task.after):
        return
    try:
        TopologicalSorter({number: task.after for number, task in enumerate(job.tasks)}).prepare()
    except CycleError as error:
        names = [repr(job.tasks[number].name) for number in reversed(error.args[1])]
        shown = names if len(names) <= 12 else [*names[:10], "...", names[-1]]
        raise NoAnswerError(
            f"job {job.name!r} deadlocks on a dependency cycle: {' waits for '.join(shown)}. "
            "Remove one of these dependencies."
        ) from None
