"""Run a study's cases, locally or on Dask. Identical cases run once, and each is saved as it finishes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError
from rackfabric.studies.cases import Case, Outcome
from rackfabric.studies.checkpoint import Checkpoint
from rackfabric.studies.local import LocalWorkers
from rackfabric.studies.remote import DaskWorkers

# More batches may follow, so a batch of cases fills only this share of the rest of the progress bar.
_SHARE_OF_THE_BAR = 0.7
_MANY_CASES = 10  # A smaller batch fills less, in proportion.


@dataclass(frozen=True)
class Execution:
    """Where cases run and where they are saved. None of these options changes a result."""

    workers: int | None = None
    scheduler: str | None = None
    checkpoint: str | Path | None = None
    fresh: bool = False

    def __post_init__(self) -> None:
        count = self.workers
        if count is not None and (type(count) is not int or not 1 <= count <= limits.MAX_WORKERS):
            raise InputError(f"workers is {count!r}. Give a whole number from 1 to {limits.MAX_WORKERS:,}.")
        if count is not None and self.scheduler is not None:
            raise InputError("give --workers for this machine or --scheduler for Dask, not both.")
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")


class Runner:
    """Runs batches of cases. `computed` counts the cases run, and `reused` those found in the checkpoint."""

    def __init__(self, workers: LocalWorkers | DaskWorkers, checkpoint: Checkpoint | None) -> None:
        self._workers, self._checkpoint = workers, checkpoint
        self._outcomes: dict[str, Outcome] = {}
        self.computed = self.reused = 0

    def run(self, cases: Sequence[Case], activity: str) -> list[Outcome]:
        """Return the outcomes in the order of the cases."""
        new = {case.key: case for case in cases if case.key not in self._outcomes}
        saved = self._checkpoint.outcomes if self._checkpoint else {}
        todo = [case for key, case in new.items() if key not in saved]
        self._outcomes |= {key: saved[key] for key in new if key in saved}
        self.reused += len(new) - len(todo)
        with progress.stage(_SHARE_OF_THE_BAR * min(len(todo) / _MANY_CASES, 1)):
            for done, (case, outcome) in enumerate(self._workers.run(todo), len(new) - len(todo) + 1):
                self._outcomes[case.key] = outcome
                if self._checkpoint:
                    self._checkpoint.save(case.key, outcome)
                self.computed += 1
                progress.report(f"{activity}, {done:,} of {len(new):,}", done, len(new))
        return [self._outcomes[case.key] for case in cases]


@contextmanager
def running(execution: Execution) -> Iterator[Runner]:
    """Yield a runner, and end its workers however the block ends."""
    path, address = execution.checkpoint, execution.scheduler
    with ExitStack() as stack:
        workers = LocalWorkers(execution.workers) if address is None else DaskWorkers(address)
        stack.enter_context(closing(workers))
        checkpoint = None if path is None else Checkpoint(Path(path), execution.fresh)
        yield Runner(workers, checkpoint)
        if checkpoint:
            checkpoint.rewrite()
