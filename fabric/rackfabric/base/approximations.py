"""Every approximation that a result can declare, and the thresholds at which each one starts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Approximation = Literal[
    "paced",
    "weighted-flow",
    "aggregated-flows",
    "time-steps",
    "tolerance",
    "estimated-ecmp",
    "routing-cut-short",
    "extrapolated",
    "interpolated-steps",
    "standing-load",
    "replicated",
    "random-phases",
    "alike-placements",
]

EXPLANATIONS: dict[Approximation, str] = {
    "paced": "A transfer of unequal flows moves in step (paced), which can be faster than fair sharing.",
    "weighted-flow": (
        "A pipelined or paced transfer competes with others as one weighted flow, which is approximate."
    ),
    "aggregated-flows": (
        "A transfer's flows are aggregated by size, start time and route, which is usually within 3% of "
        "fair sharing. --sharing fair is exact, and slower."
    ),
    "time-steps": (
        "A large matrix's rates are updated in time steps, which adds up to about 1% to its time. "
        "--sharing fair is exact, and slower."
    ),
    "tolerance": "Fair sharing is approximate, because a tolerance is set.",
    "estimated-ecmp": "ECMP collisions are estimated statistically at this size, not hashed path by path.",
    "routing-cut-short": "The search for balanced routes was cut short at this size.",
    "extrapolated": "A training step is extrapolated from its first rounds of micro-batches.",
    "interpolated-steps": "Serving steps are interpolated between the shapes that were simulated.",
    "standing-load": (
        "Other jobs feel a service's mean traffic and kernels, not its single steps. Its steps are timed as "
        "if their present work went on."
    ),
    "replicated": "A part of the cluster was simulated, and its figures are multiplied up.",
    "random-phases": (
        "A queued job's step is timed at the share of the links that its neighbours leave it, whose steps "
        "are taken to be at random phases."
    ),
    "alike-placements": (
        "Queued jobs that lie alike share one timing, and their traffic is spread evenly over each switch's "
        "uplinks."
    ),
}


@dataclass
class Thresholds:
    """The sizes above which an approximation replaces the exact method."""

    fair_flows: int = 25_000
    """Flows of one phase that `auto` sharing simulates exactly. More are paced if they are equal, and
    otherwise stepped or aggregated."""
    fair_entries: int = 2_000_000
    """The same limit on flows times the links that each crosses."""
    stepped_flows: int = 2_000_000
    """Listed flows of one phase, as from a matrix, that stay single and move in time steps."""
    stepped_peers: int = 1024
    """More flows than that do so too, if the mean rank has fewer than this many."""
    contending_flows: int = 250_000
    """Flows of all the transfers that contend at one time. Above it, further equal flows are aggregated."""
    contending_entries: int = 8_000_000
    """The same limit on flows times the links that each crosses."""
    class_entries: int = 5_000_000
    """Classes times links of an aggregated transfer, up to which each pair of domains has its own classes."""
    zone_entries: int = 20_000_000
    """The same for unequal flows, which have classes for each pair of up to 8 zones, and fewer above it."""
    aggregated_routes: int = 1024
    """Sets of unequally loaded uplinks that a class of aggregated flows crosses, up to which the flows
    of each set have their own rate."""
    pacing_gain: float = 0.01
    """A library that balances routes also paces a phase, if fair sharing is slower by more than this."""
    routing_gap: float = 0.05
    """The share of a time that better routes might save, above which the result says so."""
    hashed_paths: int = 12_000_000
    """ECMP paths that are hashed one by one. More are estimated statistically."""
    training_tasks: int = 5_000
    """Tasks of a training step that is simulated whole. A longer one is extrapolated."""
    uneven_rounds_sends: float = 0.05
    """The share of a round spent waiting for pipeline sends, above which a step is extrapolated from more
    rounds. This is for an interleaved step whose micro-batches are not a multiple of its stages."""
    even_rounds_sends: float = 0.5
    """The same for any other step."""
    serving_run_steps: int = 256
    """Decode steps that are timed as one, at their mean context. More are taken in several such runs."""
    serving_search_gpus: int = 576
    """GPUs on which a search for a serving layout runs. On more, it runs on a part."""
    queued_placements: int = 100
    """Jobs of a queue that may span racks, up to which each is timed on its own GPUs."""


THRESHOLDS = Thresholds()


def in_order(approximations: Iterable[Approximation]) -> list[Approximation]:
    """Return each of the approximations once, in the order in which results list them."""
    used = set(approximations)
    return [name for name in EXPLANATIONS if name in used]
