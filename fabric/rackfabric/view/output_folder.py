"""A folder that holds one run's files, whole, beside any that are the user's own.

The files are made elsewhere and then put in place together. A hidden list says which are rackfabric's.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from threading import current_thread, main_thread

from rackfabric.base.errors import InputError
from rackfabric.base.notes import note

LIST, PAGE = ".rackfabric.json", "report.html"
_ARRIVING = ".rackfabric-arriving"
# The first release kept no list, and wrote these.
_FIRST_PLOTS = (
    "sweep bandwidth latency algorithms breakdown timeline links flows cluster pairs step layouts throughput "
    "time slowdown busbw tokens tokens-per-gpu cost power pareto sensitivity failures logs"
)
_FIRST_FILES = (
    "results.json results.csv inputs.json links.csv ranks.csv trace.json trials.csv cluster.graphml"
)
_Digests = dict[str, list[str]]  # by name: the contents that rackfabric may have left under it


@contextmanager
def whole_run(folder: Path) -> Iterator[tuple[Path, dict[str, Path]]]:
    """Yield a place to write a run's files, and where each has gone once the block has ended."""
    placed: dict[str, Path] = {}
    with tempfile.TemporaryDirectory(prefix="rackfabric-") as scratch, _removed_if_ended(scratch):
        yield Path(scratch), placed
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                placed |= _put_in_place(Path(scratch), folder)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise InputError(f"{folder}: cannot write the folder: {why}. Name another.") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _earlier_files(folder: Path) -> _Digests:
    """Return the files of earlier runs that nobody has changed since."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        if (folder / LIST).exists():
            listed = json.loads((folder / LIST).read_text(encoding="utf-8"))
        elif "rackfabric_version" in json.loads((folder / "inputs.json").read_text(encoding="utf-8")):
            names = [PAGE, *_FIRST_FILES.split(), *(f"{plot}.png" for plot in _FIRST_PLOTS.split())]
            listed = {name: [_digest(folder / name)] for name in names if _is_plain(folder / name)}
        else:
            return {}
        own = (path for path in folder.iterdir() if path.name in listed and _is_plain(path))
        return {path.name: [digest] for path in own if (digest := _digest(path)) in listed[path.name]}
    return {}


def _put_in_place(scratch: Path, folder: Path) -> dict[str, Path]:
    # An earlier file that this run has read is its input, and stays.
    inputs = (
        (scratch / "inputs.json").read_text(encoding="utf-8") if (scratch / "inputs.json").exists() else ""
    )
    within = "" if folder.resolve() == Path.cwd().resolve() else f"{folder.resolve().name}/"
    earlier = {name: own for name, own in _earlier_files(folder).items() if f"{within}{name}" not in inputs}
    arriving = folder / _ARRIVING
    targets, new = {}, _Digests()
    for path in sorted(scratch.iterdir(), key=lambda path: (path.name == PAGE, path.name)):
        name, digest = path.name, _digest(path)
        while name not in earlier and os.path.lexists(folder / name):
            if _is_plain(folder / name) and _digest(folder / name) == digest:
                break
            name = f"{Path(name).stem}.new{path.suffix}"
        if name != path.name:
            note(f"{folder / path.name} is your own, or you changed it. It stays, and this run's is {name}.")
        targets[path.name], new[name] = folder / name, [digest]

    def list_as_ours(files: _Digests) -> None:
        (arriving / LIST).write_text(json.dumps(files, indent=0, sort_keys=True), encoding="utf-8")
        (arriving / LIST).replace(folder / LIST)

    with _uninterrupted():
        shutil.rmtree(arriving, ignore_errors=True)
        try:
            arriving.mkdir()
            for name in targets:
                shutil.move(scratch / name, arriving / name, shutil.copyfile)
            # Should the process be killed now, the next run knows both sets. The page goes first and comes
            # last.
            list_as_ours({name: earlier.get(name, []) + new.get(name, []) for name in earlier | new})
            for name in sorted(earlier, key=lambda name: name != PAGE):
                (folder / name).unlink()
            for name, target in targets.items():
                (arriving / name).replace(target)
            list_as_ours(new)
        finally:
            shutil.rmtree(arriving, ignore_errors=True)
    return targets


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make another run wait its turn, where the system can lock a folder."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


@contextmanager
def _removed_if_ended(scratch: str) -> Iterator[None]:
    """A request to end stops Python at once, without its cleaning up, unless somebody else handles it."""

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
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, and a request to end, until the block is over."""
    held: list[int] = []
    before = {}
    with suppress(ValueError):  # Only the main thread has signals.
        for number in (signal.SIGINT, signal.SIGTERM):
            before[number] = signal.signal(number, lambda got, _: held.append(got))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for got in held:
            signal.raise_signal(got)
