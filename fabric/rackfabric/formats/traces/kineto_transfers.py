"""What a communication kernel of a PyTorch profiler trace sends, and to whom."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

from rackfabric.base import limits
from rackfabric.formats.traces.recording import RankTrace, Transfer

_Arguments = Mapping[str, Any]
# A kernel runs the first of these that its name starts with, whatever its punctuation.
_COLLECTIVES = (
    *("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "barrier"),
    *("reduce", "gather", "scatter", "send", "recv"),
)
# The first of these patterns that is in a data type's name gives its size.
_TYPE_BYTES = {"float[48]": 1, "complexdouble": 16, "complexfloat": 8, "complexhalf": 4}
_TYPE_BYTES |= {"half|16|short": 2, "double|long|64": 8, "char|byte|bool|int8": 1, "float|int": 4}


class TransferReader:
    """Reads one rank's transfers. `groups` is the job's table of process groups."""

    def __init__(self, trace: RankTrace, groups: Iterable[Any]) -> None:
        self._trace = trace
        listed = (group for group in groups if isinstance(group, dict))
        # A long list is cut short with dots. The kernels then tell the group's size and stride.
        whole = (group for group in listed if "..." not in str(group.get("ranks")))
        self._groups = {str(group["pg_name"]): _numbers(group.get("ranks", ())) for group in whole}

    def transfers(
        self,
        own: _Arguments,
        annotated: str,
        shapes: _Arguments,
        described: Sequence[_Arguments],
        time_s: float,
    ) -> list[Transfer]:
        """Return a kernel's transfers, from its `own` arguments if it has them.

        An older trace has only an `annotated` name and `shapes` around the launch. A batch of sends and
        receives is one kernel, whose parts the host has `described` before it.
        """
        written = str(own.get("Collective name") or annotated)
        batch = [self._transfer(str(each.get("Collective name")), each, {}) for each in described]
        pairs = [transfer for transfer in batch if transfer and transfer.peer is not None]
        alone = self._transfer(written, own, shapes)
        if len(pairs) > 1 and (alone is None or alone.peer is not None):
            found = pairs
        else:
            found = [alone] if alone else pairs
        if not found:
            what = (
                f"{written[:40]!a} kernels have no size or peer"
                if written
                else "communication kernels have no label"
            )
            self._trace.unread[f"{what}, and keep their recorded time"] += 1
        return [transfer._replace(recorded_s=time_s) for transfer in found or [Transfer("unknown", 0.0)]]

    def joins_all_ranks(self, transfer: Transfer) -> bool:
        """Tell whether no rank can end the transfer before all have come to it."""
        is_whole_job = len(transfer.group) in (0, self._trace.ranks)
        return is_whole_job and transfer.name.startswith(("all-", "reduce-", "barrier"))

    def _transfer(self, written: str, arguments: _Arguments, shapes: _Arguments) -> Transfer | None:
        letters = re.sub("[^a-z]", "", written.lower())
        name = next((known for known in _COLLECTIVES if letters.startswith(known.replace("-", ""))), None)
        count, value_bytes = _count_and_value_bytes(arguments, shapes)
        size_bytes = count * value_bytes
        if (
            name is None
            or not (value_bytes or name == "barrier")
            or not 0 <= size_bytes <= limits.MAX_SIZE_BYTES
        ):
            return None
        if name in ("send", "recv"):
            # A peer's rank is its number in the whole job, not in the group.
            peer = int(arguments.get("Dst Rank" if name == "send" else "Src Rank", -1))
            return Transfer(name, size_bytes, peer=peer) if peer >= 0 else None
        group = self._group(arguments)
        splits_bytes = self._splits_bytes(arguments, group, size_bytes) if name == "all-to-all" else ()
        return Transfer(name, size_bytes, group, splits_bytes=splits_bytes)

    def _splits_bytes(
        self, arguments: _Arguments, group: Sequence[int], size_bytes: float
    ) -> tuple[float, ...]:
        """The splits count rows of the tensor, and not its values, so only their shares are used."""
        written = str(arguments.get("In split size", ""))
        splits = _numbers(written)
        if "..." not in written and any(splits) and len(splits) == (len(group) or self._trace.ranks):
            return tuple(size_bytes * split / sum(splits) for split in splits) if len(set(splits)) > 1 else ()
        if len(set(splits)) > 1:
            self._trace.unread[
                "all-to-alls list only some of their uneven splits, and are run as even ones"
            ] += 1
        return ()

    def _group(self, arguments: _Arguments) -> tuple[int, ...]:
        """Return a kernel's ranks. Prefer the job's table of groups, since a kernel truncates a long list."""
        if listed := self._groups.get(str(arguments.get("Process Group Name"))):
            return listed
        size, ranks = int(arguments.get("Group size", 0)), _numbers(arguments.get("Process Group Ranks", ""))
        if 1 < len(ranks) < size <= limits.MAX_NAMED_RANKS:
            stride = ranks[1] - ranks[0]
            return tuple(range(ranks[0], ranks[0] + size * stride, stride))
        if not ranks and size not in (0, self._trace.ranks):
            problem = "collectives of a smaller group do not name its ranks, and are run on all"
            self._trace.unread[problem] += 1
        return ranks


def _numbers(listed: object) -> tuple[int, ...]:
    """Return the numbers of a list, which the profiler often writes inside a string."""
    return tuple(map(int, re.findall("[0-9]{1,18}", str(listed))))


def _count_and_value_bytes(arguments: _Arguments, shapes: _Arguments) -> tuple[float, int]:
    """Return how many values a transfer takes in, and the size of each. Either is 0 if it is not known."""
    if "In msg nelems" in arguments:
        count, data_type = float(arguments["In msg nelems"]), arguments.get("dtype")
    elif shapes.get("Input Dims") and shapes.get("Input type"):
        count, data_type = float(prod(map(int, shapes["Input Dims"][0]))), shapes["Input type"][0]
    else:
        return 0.0, 0
    sizes = (size for words, size in _TYPE_BYTES.items() if re.search(words, str(data_type).lower()))
    return count, next(sizes, 0)
