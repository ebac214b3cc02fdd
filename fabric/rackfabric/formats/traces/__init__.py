"""Traces of recorded jobs: one rank's file, or a folder of them. Every reader returns a `RankTrace`."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError, located, note
from rackfabric.base.files import shipped
from rackfabric.base.files.existing import record_input
from rackfabric.base.units import format_size, quoted_list
from rackfabric.formats.traces.chakra import read_chakra
from rackfabric.formats.traces.kineto import read_kineto
from rackfabric.formats.traces.recording import NoTraceError, OpenTrace, RankTrace, Recording

# Each returns None for a file in another format. A file that none of them recognises is read as Chakra's,
# which has no signature.
_READERS: tuple[Callable[[OpenTrace], RankTrace | None], ...] = (read_kineto,)
_BLOCK_BYTES = 2**20
_TRACE_NAME = re.compile(r"[^.].*\.(json|et)(\.gz)?", re.I)
# What follows the rank in a file's name. The PyTorch profiler adds a time stamp.
_AFTER_RANK = re.compile(r"(\.[0-9]{10,})?(\.pt\.trace)?\.(json|et)(\.gz)?$", re.I)


def _blocks(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Yield a file's bytes in blocks: unzipped if need be, and without a byte order mark."""
    too_large = InputError(
        f"unzipped, the trace is over the limit of {format_size(max_bytes)}. Record fewer steps."
    )
    record_input(path)
    with path.open("rb") as raw:
        is_zipped = raw.peek(2).startswith(b"\x1f\x8b")
        if not is_zipped and path.stat().st_size > max_bytes:
            raise too_large
        file = gzip.GzipFile(fileobj=raw) if is_zipped else raw
        block = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
        while block:
            if file.tell() > max_bytes:
                raise too_large
            yield block
            block = file.read(_BLOCK_BYTES)


def _read_rank(path: Path, may_be_other: bool) -> RankTrace | None:
    """Read one rank's file. If the trace does not state its rank, take the last number in the file's name.

    Return None for JSON that is no trace, if it `may_be_other`.
    """
    open_trace = partial(_blocks, path)
    with located(path):
        try:
            if not path.is_file():
                raise InputError("no such file or folder. Check the path.")
            results = (read(open_trace) for read in _READERS)
            trace = next(filter(None, results), None) or read_chakra(open_trace)
        except NoTraceError:
            if may_be_other:
                return None
            raise
        except (OSError, EOFError, zlib.error) as error:
            why = getattr(error, "strerror", None) or "it is damaged or cut short"
            raise InputError(f"cannot read the file: {why}.") from None
    if trace.rank is None and (numbers := re.findall("[0-9]{1,9}", _AFTER_RANK.sub("", path.name))):
        trace.rank = int(numbers[-1])
    return trace


@progress.garbage_collection_paused()
def read_recording(source: str | Path, base: Path | None = None) -> Recording:
    """Return the traces in a file or a folder, whose path is relative to `base`."""
    path = shipped.resolve(source, base)
    files, others = [path], []
    if path.is_dir():
        everything = sorted(file for file in path.iterdir() if not file.name.startswith("."))
        files = [file for file in everything if _TRACE_NAME.fullmatch(file.name)]
        if not files:
            raise InputError(f"{path}: the folder has no .json or .et file, zipped or not. Name a trace.")
        others = [file.name for file in everything if file not in files]
    traces: dict[int, RankTrace] = {}
    for done, file in enumerate(files):
        progress.detail("reading traces", done, len(files))
        if (trace := _read_rank(file, may_be_other=bool(traces) or file != files[-1])) is None:
            others.append(file.name)
            continue
        if (rank := trace.rank or 0) in traces:
            raise InputError(
                f"{file}: another file is of rank {rank} too. Keep one trace for each rank in the folder."
            )
        traces[rank] = trace
        if sum(trace.events for trace in traces.values()) > limits.MAX_TRACE_EVENTS:
            raise InputError(
                f"{path}: the traces have over {limits.MAX_TRACE_EVENTS:,} events. "
                "Give one rank's file alone."
            )
    if others:
        note(f"{path}: these are not read as traces: {quoted_list(sorted(others), 5)}.")
    ranks = max(trace.ranks for trace in traces.values())
    if not ranks and len(traces) == 1:
        return Recording(str(path), 0, {0: traces[min(traces)]})
    ranks = ranks or max(traces) + 1
    if not 0 <= min(traces) <= max(traces) < ranks <= limits.MAX_NAMED_RANKS:
        raise InputError(
            f"{path}: the ranks {min(traces)} to {max(traces)} are not those of a job of {ranks:,}."
        )
    return Recording(str(path), ranks, traces)
