"""The one rule for a file that is already there.

rackfabric replaces a file only if it wrote that file itself, nobody has changed it, and the command has not
read it. Any other file stays, and the new one gets `.new` in its name.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from hashlib import file_digest, sha256
from pathlib import Path

from rackfabric.base.errors import InputError, note
from rackfabric.base.files.write import write_bytes, write_text

_inputs: ContextVar[set[str] | None] = ContextVar("inputs", default=None)


@contextmanager
def keeping_inputs() -> Iterator[None]:
    """Keep the files that are read inside the block from being replaced there."""
    outer = _inputs.get()
    token = _inputs.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _inputs.reset(token)


def record_input(path: Path) -> None:
    if (inputs := _inputs.get()) is not None:
        inputs.add(os.path.realpath(path))


def is_input(path: Path) -> bool:
    return os.path.realpath(path) in (_inputs.get() or ())


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def free_path(wanted: Path, digest: str, may_replace: Callable[[Path], bool]) -> Path:
    """Return where new content of this digest goes. A file that holds the same already loses nothing."""
    path = wanted
    while os.path.lexists(path) and not may_replace(path):
        if path.is_file() and not path.is_symlink() and digest_of(path) == digest:
            break
        path = path.with_suffix(f".new{wanted.suffix}")
    if path != wanted:
        why = "is an input of this run" if is_input(wanted) else "is your own, or you changed it"
        note(f"{wanted} {why}. It stays, and this run's is {path.name}.")
    return path


def write_output(wanted: str | Path, content: str | bytes) -> Path:
    """Write one file that a user has named, and return its path.

    The user's cache folder remembers what was written, so that no hidden file lies beside it.
    """
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    digest = sha256(data).hexdigest()
    path = free_path(Path(wanted), digest, _may_replace)
    write_bytes(path, data)
    with suppress(InputError):  # Without the record, the file is only kept once too often.
        write_text(_record_of(path), digest)
    return path


def _record_of(path: Path) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("rackfabric") / "written" / sha256(os.fsencode(path.resolve())).hexdigest()


def _may_replace(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:  # A pipe or an empty file holds nothing to lose.
        return True
    try:
        return not is_input(path) and _record_of(path).read_bytes() == digest_of(path).encode()
    except OSError:
        return False
