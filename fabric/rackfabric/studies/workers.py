"""The processes that run a study's cases: on this machine's cores, or on a Dask cluster."""

import logging
import os
import pickle
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import IO, Any, cast

from rackfabric.base import __version__, progress
from rackfabric.base.errors import InputError
from rackfabric.studies.cases import Case, Outcome

_WORKER_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import work; work()"
_START_DELAY_S = 1.0  # A worker takes about this long to start, so shorter studies start none.
_WORKER_DIED = EOFError, OSError, pickle.UnpicklingError

CONNECT_S = 10.0
WITHOUT_WORKERS_S = 120.0
_CASES_PER_THREAD = 8  # This keeps a thread busy without filling the scheduler's memory.
_RESUME = "Finished cases are saved: run the study again to go on."


def usable_cores() -> int:
    """Return how many cores this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container sees all its host's cores, whatever its quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, -(-quota // period))
    return cores


class LocalWorkers:
    """Worker processes on this machine.

    If `workers` is None, there is one for each core, and this process runs cases itself until the first
    worker is ready. If it is 1, this process runs them all.

    They are plain subprocesses that take pickled cases on standard input. The workers of `multiprocessing`
    would import the user's script again, and both they and loky's keep running when the parent is killed.
    """

    def __init__(self, workers: int | None) -> None:
        self._max_workers = workers or usable_cores()
        self._runs_cases_too = workers is None or workers == 1
        self._waiting: SimpleQueue[Case | None] = SimpleQueue()
        self._done: SimpleQueue[tuple[Case | None, Outcome | BaseException]] = SimpleQueue()
        self._threads: list[Thread] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._closed, self._ready = Lock(), Event(), Event()

    def run(self, cases: Sequence[Case]) -> Iterator[tuple[Case, Outcome]]:
        """Yield the cases with their outcomes, as they finish."""
        for waiting in cases:
            self._waiting.put(waiting)
        for_workers = len(cases) - 1 if self._runs_cases_too else len(cases)
        wanted = min(self._max_workers, for_workers) if self._max_workers > 1 else 0
        while len(self._threads) < wanted:
            self._threads.append(Thread(target=self._feed_worker, daemon=True))
            self._threads[-1].start()
        for _ in cases:
            case, outcome = self._next_outcome()
            if isinstance(outcome, BaseException):
                raise outcome
            yield cast(Case, case), outcome

    def _next_outcome(self) -> tuple[Case | None, Outcome | BaseException]:
        while True:
            if self._runs_cases_too and not self._ready.is_set() and self._done.empty():
                with suppress(Empty):
                    if case := self._waiting.get_nowait():
                        return case, case.run()
            with suppress(Empty):
                return self._done.get(timeout=0.5)  # On Windows, Ctrl-C cannot interrupt an untimed wait.

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for process in self._processes:
            process.kill()
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            with suppress(OSError), process:
                pass  # Leaving the block closes its pipes and waits for it.

    def _feed_worker(self) -> None:
        """Start one worker and send it cases until `close`. Each worker has a thread that runs this."""
        if self._runs_cases_too and self._closed.wait(_START_DELAY_S):
            return
        try:
            pipes = None
            with suppress(*_WORKER_DIED):
                pipes = self._start_worker()
            while case := self._waiting.get():
                try:
                    answer = _run_on_worker(pipes := pipes or self._start_worker(), case)
                except _WORKER_DIED:  # The case gets one more try, on a new worker.
                    answer = _run_on_worker(pipes := self._start_worker(), case)
                self._done.put((case, answer))
        except _WORKER_DIED:
            advice = "It may have run out of memory. Run the study again with --workers 1, or fewer GPUs."
            self._done.put((None, InputError(f"a worker died, or could not start. {advice}")))
        except Exception as error:
            self._done.put((None, error))

    def _start_worker(self) -> tuple[IO[bytes], IO[bytes]]:
        with self._lock:
            if self._closed.is_set():
                raise EOFError
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_PROGRAM, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C then reaches this process alone, which ends the workers.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self._processes.append(process)
        pipes = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        pickle.load(pipes[1])  # The worker says that it is ready.
        self._ready.set()
        return pipes


def _run_on_worker(pipes: tuple[IO[bytes], IO[bytes]], case: Case) -> Outcome | BaseException:
    pipes[0].write(pickle.dumps(case))
    pipes[0].flush()
    return cast(Outcome | BaseException, pickle.load(pipes[1]))


def work() -> None:
    """Be a worker: read pickled cases from standard input, and write their outcomes to standard output."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the answers.
    cases: SimpleQueue[Case] = SimpleQueue()

    def listen() -> None:
        # The pipe closes whenever the parent exits, even by SIGKILL. Exit then, even in the middle of a case.
        try:
            while True:
                cases.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    Thread(target=listen, daemon=True).start()
    answer: object = "ready"
    while True:
        try:
            answers.write(pickle.dumps(answer))
            answers.flush()
        except OSError:
            os._exit(0)
        try:
            answer = cases.get().run()
        except MemoryError:
            answer = MemoryError()
        except Exception:
            answer = RuntimeError(f"a worker failed:\n{traceback.format_exc()}")


def run_pickled(version: str, case: bytes) -> Outcome:
    """Run a case on a worker, unpickling it only after checking that the rackfabric versions agree."""
    if version != __version__:
        raise InputError(f"a Dask worker has rackfabric {__version__}, not {version}. Install the same.")
    return dict(pickle.loads(case).run())


class DaskWorkers:
    """The workers of the Dask scheduler at `address`. They need rackfabric, and none of the study's files."""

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
