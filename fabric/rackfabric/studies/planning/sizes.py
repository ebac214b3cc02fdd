"""The racks of a plan: the most that its limits allow, or its phases of growth and what each costs."""

from collections.abc import Sequence
from math import floor, inf

from rackfabric.base.errors import InputError
from rackfabric.cost.growth import moved_cables
from rackfabric.cost.materials import bill_for, count_parts
from rackfabric.questions.scenario.source import Scenario, build_cluster
from rackfabric.studies.cases import Outcome, ScenarioSnapshot
from rackfabric.studies.grid import Axis, Point, cluster_axis
from rackfabric.studies.planning.targets import PlanTable
from rackfabric.studies.study import Study

BUILT_FOR = "scale_out.built_for_racks"
_FIRST_SIZES_TRIED = 16  # A design with pods may not be possible with fewer racks.


def phase_axes(table: PlanTable) -> tuple[list[Axis], list[Axis]]:
    """Return the axis of ways to grow, which is a choice, and that of the phases. Both may be absent."""
    if not table.phases:
        return [], []
    ways = {
        "as-you-go": ("grow as you go", {}),
        "final-spine": ("final spine now", {BUILT_FOR: table.phases[-1]}),
    }
    growth = dict(way for name, way in ways.items() if table.growth in (name, "both", None))
    phases = cluster_axis("racks", {racks: {"racks": racks} for racks in table.phases})
    return [cluster_axis("growth", growth)] * (len(table.phases) > 1), [phases]


def measure_moves(snapshot: ScenarioSnapshot, racks_before: int) -> Outcome:
    """Return the cables that `moved` when a design grew to its present racks."""
    after = snapshot.scenario_or_raise()
    before = after.with_cluster({"racks": racks_before})
    return {
        "moved": moved_cables(*(build_cluster(own.table["cluster"], own.files) for own in (before, after)))
    }


def with_most_racks(
    study: Study, table: PlanTable, designs: Sequence[Point], across: Sequence[Point]
) -> tuple[Axis, list[Point]]:
    """Return an axis of racks, and each design with the most racks that its limits allow everywhere."""
    found = [min(_most_racks(study, table, study.at({**d, **at})) for at in across) for d in designs]
    axis = cluster_axis("racks", {racks: {"racks": racks} for racks in sorted(set(found))})
    choice_of = {choice.shown: choice for choice in axis.choices}
    return axis, [{**design, axis: choice_of[racks]} for design, racks in zip(designs, found, strict=True)]


def _most_racks(study: Study, table: PlanTable, scenario: Scenario) -> int:
    """If not even the smallest cluster is within the limits, return that, so that the plan can say why."""
    halls = scenario.table["cluster"].get("halls.count", 1)
    step = halls if isinstance(halls, int) and halls > 0 else 1

    def used(steps: int) -> float:
        """Return the largest share of a limit that a cluster takes, or inf if it cannot be built."""
        try:
            cluster = build_cluster(scenario.table["cluster"] | {"racks": steps * step}, scenario.files)
        except InputError:
            return inf
        if (parts := count_parts(cluster)) is None:
            return inf
        bill = bill_for(parts, study.prices)
        return float(max(getattr(bill, key) / cap for key, cap in table.caps().items()))

    smallest = guess = next((steps for steps in range(1, _FIRST_SIZES_TRIED + 1) if used(steps) < inf), 1)
    within, beyond = smallest - 1, inf
    while beyond - within > 1:
        share = used(guess)
        within, beyond = (guess, beyond) if share <= 1 + 1e-9 else (within, guess)
        # Cost and power are nearly in proportion to the racks.
        estimate = floor(guess / share) if 0 < share < inf else (within + min(beyond, 4 * guess)) // 2
        guess = int(min(max(estimate, within + 1), beyond - 1))
    return max(within, smallest) * step
