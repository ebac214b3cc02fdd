"""Read a trace's file, or a folder with one for each rank. Formats are told by their content."""

import codecs
import gzip
import io
import re
import zlib
from functools import partial
from pathlib import Path
from typing import IO, Any

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError
from rackfabric.base.files import shipped
from rackfabric.base.files.where import located
from rackfabric.base.notes import note
from rackfabric.base.units import format_size, quoted
from rackfabric.formats.traces.chakra import read_chakra
from rackfabric.formats.traces.kineto import read_kineto
from rackfabric.formats.traces.recording import RankTrace, Recording

_TRACE_NAME = re.compile(r"[^.].*\.(json|et)(\.gz)?", re.I)


class _Limited(io.RawIOBase):
    """A file, unzipped if need be and without a byte order mark, that refuses to give more than a limit."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        with path.open("rb") as file:
            is_zipped = file.read(2) == b"\x1f\x8b"
        self._file = gzip.open(path) if is_zipped else path.open("rb")  # noqa: SIM115 (closed in `close`)
        self._left, self._most_bytes = most_bytes, most_bytes
        if not is_zipped and path.stat().st_size > most_bytes:
            self._left = -1
        if self._file.read(3) != codecs.BOM_UTF8:
            self._file.seek(0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._left -= count
        if self._left < 0:
            raise InputError(
                f"unzipped, the trace is over the limit of {format_size(self._most_bytes)}. Record "
                "fewer steps."
            )
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def _opened(path: Path, most_bytes: int) -> IO[bytes]:
    return io.BufferedReader(_Limited(path, most_bytes), 1 << 20)


def _read_rank(path: Path) -> RankTrace:
    numbers = re.findall(
        r"[0-9]{1,9}", re.sub(r"(?i)(\.[0-9]{10,})?(\.pt\.trace)?\.(json|et)(\.gz)?$", "", path.name)
    )
    named = int(numbers[-1]) if numbers else None
    with located(path):
        try:
            if not path.is_file():
                raise InputError("no such file or folder. Check the path.")
            with _opened(path, limits.MAX_TRACE_BYTES) as file:
                start = file.read(4096)
            if re.match(rb'\s*\{\s*"', start):
                trace = read_kineto(partial(_opened, path, limits.MAX_TRACE_BYTES))
            else:
                with _opened(path, limits.MAX_CHAKRA_BYTES) as file:
                    trace = read_chakra(file.read(), None)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                f"cannot read the file: {getattr(error, 'strerror', None) or 'it is damaged or cut short'}."
            ) from None
    trace.rank = named if trace.rank is None else trace.rank
    return trace


def read_recording(source: str | Path, base: Path | None = None) -> Recording:
    path = shipped.resolve(source, base)
    files = [path]
    if path.is_dir():
        everything = sorted(file for file in path.iterdir() if not file.name.startswith("."))
        files = [file for file in everything if _TRACE_NAME.fullmatch(file.name)]
        if not files:
            raise InputError(f"{path}: the folder has no .json or .et file, zipped or not. Name a trace.")
        if others := [quoted(file.name) for file in everything if file not in files]:
            note(
                f"{path}: these are not read as traces: {', '.join(others[:5])}{', ...' * (len(others) > 5)}."
            )
    traces: dict[int, RankTrace] = {}
    for done, file in enumerate(files):
        progress.detail("reading traces", done, len(files))
        trace = _read_rank(file)
        if (rank := trace.rank or 0) in traces:
            raise InputError(
                f"{file}: another file is of rank {rank} too. Keep one trace for each rank in the folder."
            )
        traces[rank] = trace
        if sum(own.events for own in traces.values()) > limits.MAX_TRACE_EVENTS:
            raise InputError(
                f"{path}: the traces have over {limits.MAX_TRACE_EVENTS:,} events. Give one rank's "
                "file alone."
            )
    ranks = max(trace.ranks for trace in traces.values())
    if not ranks and len(traces) == 1:
        return Recording(str(path), 0, {0: trace})
    if not 0 <= min(traces) <= max(traces) < (ranks := ranks or max(traces) + 1) <= limits.MAX_NAMED_RANKS:
        raise InputError(
            f"{path}: the ranks {min(traces)} to {max(traces)} are not those of a job of {ranks:,}."
        )
    return Recording(str(path), ranks, traces)
