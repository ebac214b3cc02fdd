"""The output folder, which holds all the files of one run and never overwrites the user's own files.

A run writes to a temporary folder, and its files are then moved in together. A hidden manifest lists them,
so that the next run can replace them.
"""

import json
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import current_thread, main_thread

from rackfabric.base.errors import InputError
from rackfabric.base.files.existing import digest_of, free_path, is_input

MANIFEST, PAGE = ".rackfabric.json", "report.html"
_STAGING = ".rackfabric-arriving"
_LOCK = ".rackfabric.lock"
_Digests = dict[str, list[str]]  # For each file name, the hashes of what rackfabric may have written to it.


@contextmanager
def whole_run(folder: Path) -> Iterator[tuple[Path, dict[str, Path]]]:
    """Yield a temporary folder for a run's files, and a dict that gets their final paths after the block."""
    placed: dict[str, Path] = {}
    with tempfile.TemporaryDirectory(prefix="rackfabric-") as scratch, _removed_on_sigterm(scratch):
        yield Path(scratch), placed
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                placed |= _move_into(Path(scratch), folder)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise InputError(f"{folder}: cannot write the folder: {why}. Name another.") from None


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _earlier_files(folder: Path) -> _Digests:
    """Return the files of earlier runs that nobody has changed since."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        listed = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        listed_files = (path for path in folder.iterdir() if path.name in listed and _is_regular_file(path))
        return {
            path.name: [digest] for path in listed_files if (digest := digest_of(path)) in listed[path.name]
        }
    return {}


def _move_into(scratch: Path, folder: Path) -> dict[str, Path]:
    """Replace the earlier run's files with those in `scratch`. Return the final path of each."""
    earlier = {name: own for name, own in _earlier_files(folder).items() if not is_input(folder / name)}
    staging = folder / _STAGING
    targets, new = {}, _Digests()
    for path in sorted(scratch.iterdir(), key=lambda path: (path.name == PAGE, path.name)):
        digest = digest_of(path)
        target = free_path(folder / path.name, digest, lambda there: there.name in earlier)
        targets[path.name], new[target.name] = target, [digest]

    def write_manifest(files: _Digests) -> None:
        (staging / MANIFEST).write_text(json.dumps(files, indent=0, sort_keys=True), encoding="utf-8")
        (staging / MANIFEST).replace(folder / MANIFEST)

    with _signals_deferred():
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            for name in targets:
                shutil.move(scratch / name, staging / name, shutil.copyfile)
            # List the old files and the new, so that the next run can clean up if this one is killed.
            write_manifest({name: earlier.get(name, []) + new.get(name, []) for name in earlier | new})
            # The report is removed first and added last, so it never stands beside another run's files.
            for name in sorted(earlier, key=lambda name: name != PAGE):
                (folder / name).unlink()
            for name, target in targets.items():
                (staging / name).replace(target)
            write_manifest(new)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return targets


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make other runs that write to the folder wait."""
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
            stack.enter_context(FileLock(folder / _LOCK))
        yield


@contextmanager
def _removed_on_sigterm(scratch: str) -> Iterator[None]:
    """SIGTERM skips Python's clean-up, so remove `scratch` in a handler, unless the program has its own."""

    def end(number: int, _frame: object) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or current_thread() is not main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defer SIGINT (Ctrl-C) and SIGTERM until the block is over."""
    deferred: list[int] = []
    before = {}
    with suppress(ValueError):  # Only the main thread can set signal handlers.
        for number in (signal.SIGINT, signal.SIGTERM):
            before[number] = signal.signal(number, lambda received, _: deferred.append(received))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for received in deferred:
            signal.raise_signal(received)
