"""The JSON of a PyTorch profiler trace, parsed a block at a time, since a trace may have gigabytes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Raw, Struct, field
from msgspec.json import Decoder

_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*(,)\s*\{")
# The profiler copies names into its JSON unescaped, with any control characters and bytes that are not UTF-8.
_PLAIN_TEXT = b" " * 32 + bytes(range(32, 128)) + b"?" * 128
_TAIL_BYTES, _MOST_CUTS_TRIED = 2**14, 4
_MOST_UNPARSED_BYTES = 2**26  # No event is so long, so the JSON must be broken.


class ProfilerEvent(Struct, gc=False):
    """Most events are never used, so their `args` are parsed only on request."""

    ph: Any = None
    cat: Any = None
    name: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = None
    args: Raw = Raw(b"null")

    def arguments(self) -> dict[str, Any]:
        return _ARGUMENTS.decode(self.args) or {}


class _Document(Struct):
    events: list[ProfilerEvent] = field(default_factory=list, name="traceEvents")
    job: dict[str, Any] | None = field(default=None, name="distributedInfo")
    devices: list[dict[str, Any]] | None = field(default=None, name="deviceProperties")


_ARGUMENTS: Decoder[dict[str, Any] | None] = Decoder(dict[str, Any] | None)
_EVENTS, _DOCUMENT = Decoder(list[ProfilerEvent]), Decoder(_Document)


class ProfilerJson:
    """`job` and `device` may follow the events in the file, so they are known once `events` has ended.

    Raises msgspec's DecodeError for broken JSON, and its ValidationError for JSON of another kind.
    """

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self.job: dict[str, Any] = {}
        self.device = ""

    def events(self) -> Iterator[ProfilerEvent]:
        head, unparsed = b"", b""
        for block in self._blocks:
            unparsed += block.translate(_PLAIN_TEXT)
            if not head and (start := _EVENTS_START.search(unparsed)):
                head, unparsed = unparsed[: start.end()], unparsed[start.end() :]
            if head:
                events, unparsed = _whole_events(unparsed)
                yield from events
            if len(unparsed) > _MOST_UNPARSED_BYTES:
                if head:
                    raise DecodeError
                return  # Long JSON of another kind, such as PyTorch's execution trace.
        rest = _DOCUMENT.decode(head + unparsed)
        self.job, self.device = rest.job or {}, str(rest.devices[0].get("name", "")) if rest.devices else ""
        yield from rest.events


def _whole_events(text: bytes) -> tuple[list[ProfilerEvent], bytes]:
    """Return the events at the start of a part of the list, and the rest of that part.

    A cut inside an event or a string leaves invalid JSON, so a cut that parses lies between two events.
    """
    commas = [found.start(1) for found in _BETWEEN_OBJECTS.finditer(text, max(len(text) - _TAIL_BYTES, 0))]
    for comma in reversed(commas[-_MOST_CUTS_TRIED:]):
        with suppress(DecodeError):
            return _EVENTS.decode(b"[" + text[:comma] + b"]"), text[comma + 1 :]
    return [], text
