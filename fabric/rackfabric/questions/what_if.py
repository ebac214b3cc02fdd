"""What an answer is compared with: the same work without the faults, and with the other software."""

from collections.abc import Callable, Iterable
from math import inf
from typing import TypeVar

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import RackfabricError
from rackfabric.base.options import SOFTWARE_NAMES
from rackfabric.base.units import format_time
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.view.words import first_few, shortened

OTHER_SOFTWARE = {"today": "tuned", "tuned": "today"}
_MOST_RANKS_TIMED_TWICE = 10_000  # Beyond this, timing the other software too would double a long wait.
_LEAST_CHANGE = 0.0005
_MOST_STATES_TOLD = 2  # of one part
_MOST_AVOIDED_NAMED = 3
_Timed = TypeVar("_Timed")


def with_other_software(cluster: Cluster, ranks: int, run: Callable[[Cluster], _Timed]) -> _Timed | None:
    """Return what `run` gives with the other software, or None if that has nothing to tell."""
    if cluster.ideal or cluster.settings.rack is None or ranks > _MOST_RANKS_TIMED_TWICE:
        return None
    try:
        return run(cluster.with_software(OTHER_SOFTWARE[cluster.settings.software]))
    except RackfabricError:  # Only the other software cannot run, so the run that was asked for stands.
        return None


def other_software_name(software: str) -> str:
    return SOFTWARE_NAMES[OTHER_SOFTWARE[software]]


def headroom(software: str, subject: str, time_s: float, other_s: float | None) -> list[str]:
    """Return the sentence, if any, on the other software's time. The `subject` is, say, "a step"."""
    if other_s is None:
        return []
    takes = "the same" if format_time(other_s) == format_time(time_s) else format_time(other_s)
    return [f"With {other_software_name(software)} {subject} would take {takes}."]


def faults_in_words(faults: Iterable[Fault]) -> dict[str, str]:
    """Return a phrase for each faulty part's name, such as "rack0/gpu1 is dead from 2 ms on"."""
    states: dict[str, list[str]] = {}
    for fault in sorted(faults, key=lambda fault: fault.at_s):
        state = f"runs at {100 * fault.factor:.3g}%" if fault.factor else "is dead"
        if not fault.is_permanent:
            until = "on" if fault.repair_s == inf else f"to {format_time(fault.repair_s)}"
            state += f" from {format_time(fault.at_s)} {until}"
        states.setdefault(fault.name, []).append(state)
    for own in states.values():
        if len(own) > _MOST_STATES_TOLD:
            own[1:] = [f"has {len(own) - 1:,} more faults"]
    return {name: f"{shortened(name)} {' and '.join(own)}" for name, own in states.items()}


def cost_of_faults(
    subject: str,
    time_s: float,
    healthy_s: float | None,
    why_faster: Callable[[], str],
    avoided: Iterable[str] = (),
) -> str:
    """Return the sentences that follow the faults' names, for `Answer.cost_of_faults`."""
    if healthy_s is None:
        return ""
    names = list(avoided)
    placement = f"Placement avoided {first_few(names, _MOST_AVOIDED_NAMED)}. " if names else ""
    change = time_s / healthy_s - 1 if healthy_s else 0.0
    if abs(change) < _LEAST_CHANGE:
        return f"{placement}{'So' if names else 'Even so,'} {subject} takes as long as on a healthy cluster."
    if change < 0:
        cost = f"{-change:.1%} less time than"
    else:
        cost = f"{change:.1%} longer than" if change < 1 else f"{1 + change:.3g} times as long as"
    sentences = f"{placement}So {subject} takes {cost} the {format_time(healthy_s)} of a healthy cluster."
    return f"{sentences} {why_faster()}" if change < 0 else sentences


def avoided_gpus(faults: Iterable[Fault], used: Ints) -> list[str]:
    """Return the names of the dead or slow GPUs on which no rank runs."""
    return [f.name for f in faults if len(f.parts.gpus) and not np.isin(f.parts.gpus, used).any()]
