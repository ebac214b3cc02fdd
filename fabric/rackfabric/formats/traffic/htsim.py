"""htsim's connection matrices (.cm): flows that start at a time, or when a trigger fires."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.errors import InputError, at_line, located, note
from rackfabric.base.units import parse_number, parse_time, quoted, quoted_list
from rackfabric.formats.traffic.flows import Flows, out_of_range

_SIGNATURE = re.compile(r"(?im)^[ \t]*connections[ \t]+[0-9]+[ \t]*$")
_FLOW = re.compile(r"([0-9]{1,9})\s*->\s*([0-9]{1,9})(?:\s+(.*))?")
_FIRING_KEYS = ("send_done_trigger", "recv_done_trigger")
_TRIGGER_KINDS = ("oneshot", "multishot", "barrier")
_USED_KEYS = {"src", "dst", "id", "size", "start", "trigger", *_FIRING_KEYS}
MOST_FLOW_BYTES = 2_000_000_000  # htsim reads a size into 32 signed bits.


class FlowStep(NamedTuple):
    """Flows that start together, once all those of the step numbered `after` have ended."""

    flows: Sequence[tuple[int, int, int]]  # each a source, a target and bytes
    after: int | None


def parse_connections(text: str, path: str | Path, ranks: int, start_unit: str | None) -> Flows | None:
    """Return the flows of a .cm file, or None if the text is not one."""
    if not _SIGNATURE.search(text[:4096]):
        return None
    flows: list[dict[str, float]] = []
    triggers: dict[float, tuple[str, float]] = {}  # By id: the kind, and how many flows must fire it.
    stated_flows = 0.0
    for number, raw_line in enumerate(text.lower().split("\n"), start=1):
        line, where = raw_line.partition("#")[0].strip(), at_line(path, number)
        words = line.split()
        with located(where):
            if flow := _FLOW.fullmatch(line):
                if (highest := max(int(flow[1]), int(flow[2]))) >= ranks:
                    raise out_of_range(where, highest, ranks)
                keys = _key_values((flow[3] or "").split(), "size")
                flows.append({"src": int(flow[1]), "dst": int(flow[2]), **keys})
            elif words[:1] == ["trigger"]:
                kind = next((word for word in words if word in _TRIGGER_KINDS), "oneshot")
                keys = _key_values([word for word in words[1:] if word != kind], "id")
                triggers[keys["id"]] = kind, keys.get("count", 1)
            elif len(words) == 2 and words[0] == "connections":
                stated_flows = parse_number(words[1])
            elif words and not (len(words) == 2 and words[0] in ("nodes", "triggers")):
                raise InputError(
                    f"{quoted(line)} is no flow, such as 0->1 start 0 size 1000, and no trigger."
                )
    with located(path):
        if len(flows) != stated_flows or not any(flow["size"] for flow in flows):
            raise InputError(
                f"the file states {stated_flows:g} connections, and has {len(flows):,} with a size."
            )
        starts = np.array([flow.get("start", 0.0) for flow in flows])
        if starts.any() and not start_unit:
            raise InputError(
                'htsim reads `start` as picoseconds or microseconds. Give start_unit = "ps" or "us".'
            )
        starts_s = starts * parse_time(f"1 {start_unit or 's'}")
        if starts_s.max() > limits.MAX_START_S:
            raise InputError("a start is over ten years away. Check start_unit.")
        after = _dependencies(flows, triggers)
    if unused := sorted({key for flow in flows for key in flow} - _USED_KEYS):
        note(f"{path}: these keys are not used: {quoted_list(unused)}.")
    src, dst = (np.array([flow[key] for flow in flows], np.int64) for key in ("src", "dst"))
    return Flows(src, dst, np.array([flow["size"] for flow in flows]), starts_s, after)


def _key_values(words: Sequence[str], needed: str) -> dict[str, float]:
    if len(words) % 2 or needed not in words[::2]:
        raise InputError(f"expected pairs of a key and a number, with `{needed}` among them.")
    pairs = {key: parse_number(value) for key, value in zip(words[::2], words[1::2], strict=True)}
    if not all(0 <= value <= limits.MAX_SIZE_BYTES for value in pairs.values()):
        raise InputError("a number is negative, or too large.")
    return pairs


def _dependencies(
    flows: Sequence[dict[str, float]], triggers: dict[float, tuple[str, float]]
) -> dict[int, tuple[int, ...]]:
    """Return the flows that each flow waits for. A multishot trigger pairs them in the file's order."""
    firing, waiting = defaultdict(list), defaultdict(list)
    for number, flow in enumerate(flows):
        for key in flow.keys() & _FIRING_KEYS:
            firing[flow[key]].append(number)
        if "trigger" in flow:
            waiting[flow["trigger"]].append(number)
    after: dict[int, tuple[int, ...]] = {}
    for trigger, waiters in waiting.items():
        (kind, count), firers = triggers.get(trigger, ("oneshot", 1)), tuple(firing[trigger])
        if kind == "multishot" and len(firers) >= len(waiters):
            after |= {waiter: (firer,) for waiter, firer in zip(waiters, firers, strict=False)}
        elif kind != "multishot" and len(firers) == count:
            after |= dict.fromkeys(waiters, firers)
        else:
            needed = len(waiters) if kind == "multishot" else count
            raise InputError(f"trigger {trigger:g} is fired by {len(firers)} flows, and needs {needed:g}.")
    return after


def connections_text(nodes: int, steps: Sequence[FlowStep]) -> str:
    """Return a .cm file. A flow that is too large for htsim is sent in pieces, one after another."""
    awaited = sorted({step.after for step in steps if step.after is not None})
    trigger_of = {number: trigger for trigger, number in enumerate(awaited, start=1)}
    triggers = [f"trigger id {trigger_of[n]} barrier count {len(steps[n].flows)}" for n in awaited]
    lines: list[str] = []
    for number, step in enumerate(steps):
        for source, target, size_bytes in step.flows:
            start = "start 0" if step.after is None else f"trigger {trigger_of[step.after]}"
            while size_bytes > MOST_FLOW_BYTES:
                triggers.append(f"trigger id {len(triggers) + 1} oneshot")
                piece = f"size {MOST_FLOW_BYTES} send_done_trigger {len(triggers)}"
                lines.append(f"{source}->{target} id {len(lines) + 1} {start} {piece}")
                start, size_bytes = f"trigger {len(triggers)}", size_bytes - MOST_FLOW_BYTES
            fires = f" send_done_trigger {trigger_of[number]}" if number in trigger_of else ""
            lines.append(f"{source}->{target} id {len(lines) + 1} {start} size {size_bytes}{fires}")
    head = [f"Nodes {nodes}", f"Connections {len(lines)}"]
    if triggers:
        head.append(f"Triggers {len(triggers)}")
    return "\n".join([*head, *lines, *triggers, ""])
