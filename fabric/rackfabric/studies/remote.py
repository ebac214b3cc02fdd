"""Run cases on a Dask cluster. A case carries its input files, so workers need only rackfabric installed."""

import logging
import pickle
import time
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from rackfabric.base import __version__, progress
from rackfabric.base.errors import InputError
from rackfabric.studies.cases import Case, Outcome

CONNECT_S = 10.0
WITHOUT_WORKERS_S = 120.0
_CASES_PER_THREAD = 8  # This keeps a thread busy without filling the scheduler's memory.
_RESUME = "Finished cases are saved: run the study again to go on."


def run_pickled(version: str, case: bytes) -> Outcome:
    """Run a case on a worker, unpickling it only after checking that the rackfabric versions agree."""
    if version != __version__:
        raise InputError(f"a Dask worker has rackfabric {__version__}, not {version}. Install the same.")
    return dict(pickle.loads(case).run())


class DaskWorkers:
    """The workers of the Dask scheduler at `address`."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError("--scheduler needs Dask. Run: pip install 'rackfabric[dask]'") from None
        self._address = address
        # Silence Dask, which logs a traceback for each error that this class already explains. The
        # client's logger has its own level, so it must be set too.
        logs = map(logging.getLogger, ("distributed", "distributed.client"))
        self._levels = {log: log.level for log in logs}
        for log in self._levels:
            log.setLevel(logging.CRITICAL)
        connect: Any = distributed.Client
        try:
            self._client = connect(address, timeout=CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            self._restore_logs()
            raise InputError(
                f"no Dask scheduler answers at {address!r}: {error}. Start one with `dask scheduler`, and "
                "give the address that it prints, such as tcp://127.0.0.1:8786."
            ) from None

    def run(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Outcome]]:
        """Yield the cases with their outcomes, as they finish. Dask reruns those of a worker that dies."""
        waiting = iter(cases)
        running: dict[str, tuple[Case, Any]] = {}
        done: SimpleQueue[Any] = SimpleQueue()
        threads, last_count_s, last_had_workers_s = 0, -1.0, time.monotonic()
        for finished in range(len(cases)):
            while True:
                if time.monotonic() - last_count_s > 1:
                    threads, last_count_s = self._threads(), time.monotonic()
                    last_had_workers_s = last_count_s if threads else last_had_workers_s
                if not threads:
                    progress.detail("waiting for a Dask worker", finished, len(cases))
                if last_count_s - last_had_workers_s > WITHOUT_WORKERS_S:
                    raise InputError(
                        f"the Dask scheduler has had no worker for {WITHOUT_WORKERS_S:g} s. Start one with "
                        f"`dask worker {self._address}`. {_RESUME}"
                    )
                for case in islice(waiting, max(threads * _CASES_PER_THREAD - len(running), 0)):
                    future = self._submit(case)
                    running[future.key] = case, future
                    future.add_done_callback(done.put)
                try:
                    case, future = running.pop(done.get(timeout=0.5).key)
                    break
                except Empty:
                    continue
            yield case, self._outcome(future)

    def _submit(self, case: Case) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")  # a large traffic file
                return self._client.submit(run_pickled, __version__, pickle.dumps(case), pure=False)
        except (OSError, RuntimeError) as error:
            raise self._lost() from error

    def _threads(self) -> int:
        try:
            return int(sum(self._client.nthreads().values()))
        except (OSError, RuntimeError, AttributeError) as error:
            raise self._lost() from error

    def _outcome(self, future: Any) -> Outcome:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        try:
            return dict(future.result(WITHOUT_WORKERS_S))  # Its worker may have died since.
        except KilledWorker:
            raise InputError(
                f"one case killed several Dask workers. Give them more memory. {_RESUME}"
            ) from None
        except (CancelledError, OSError) as error:
            raise self._lost() from error
        except (ImportError, RuntimeError) as error:
            if not isinstance(error, ImportError) and "deserialization" not in str(error):
                raise
            raise InputError(
                f"Dask cannot load a case. Install rackfabric {__version__} on every machine."
            ) from error

    def _lost(self) -> InputError:
        return InputError(f"the Dask scheduler at {self._address} stopped answering. {_RESUME}")

    def close(self) -> None:
        self._client.close()
        self._restore_logs()

    def _restore_logs(self) -> None:
        for log, level in self._levels.items():
            log.setLevel(level)
