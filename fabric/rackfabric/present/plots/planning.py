"""Figures of a plan: cost against performance, and how each uncertain input changes the result."""

from collections.abc import Callable, Sequence
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rackfabric.present.plots import style
from rackfabric.present.studies.phases import ways_to_grow
from rackfabric.present.studies.plan import cost_key, input_name, matters, winner_at
from rackfabric.present.studies.shared import cell, figure_columns, named
from rackfabric.results import Row
from rackfabric.studies.planning.plan import PlanResult
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.studies.planning.targets import RANKINGS

_MOST_NAMED = 12
_MOST_BARS = 14
_BLUE, _ORANGE, _, _RED = style.COLOURS[:4]


def ranking(space: DesignSpace, result: PlanResult, title: str) -> Figure:
    """Draw the designs as bars of the figure that they are ranked by, the best on top."""
    key = space.table.ranked_by
    column = figure_columns(space.study.prices)[key]
    scored = [row for row in result.designs if row["score"] is not None]
    rows = sorted(scored, key=lambda row: (not row["meets"], RANKINGS[key] * row["score"]))[: 2 * _MOST_NAMED]
    figure, (axes,) = style.new_figure(title, size=(10.5, 1.8 + 0.34 * len(rows)))
    colours = [_RED if row is result.chosen else _BLUE if row["meets"] else style.GREY for row in rows]
    bars = axes.barh(range(len(rows)), [row["score"] for row in rows], 0.7, color=colours)
    notes = [
        ", the choice" if row is result.chosen else "" if row["meets"] else ", misses a target"
        for row in rows
    ]
    texts = [style.label(column.written(row["score"]) + note) for row, note in zip(rows, notes, strict=True)]
    axes.bar_label(bars, texts, size=8, padding=3)
    axes.set_yticks(range(len(rows)), [style.label(named(row, space.choices), 70) for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.28, y=0.02)
    axes.grid(axis="y", visible=False)
    words = key.replace("_per_s", " a second").replace("_", " ")
    axes.set_xlabel(f"{words} ({'less' if RANKINGS[key] > 0 else 'more'} is better)")
    return figure


def phases(space: DesignSpace, result: PlanResult, title: str) -> Figure:
    """Draw what each way to grow has spent on the network, and the cables that it moves, phase by phase."""
    rows, racks = ways_to_grow(space, result, result.chosen or result.nearest or {}), space.table.phases
    ways = {
        way: [row for row in rows if row["growth"] == way][: len(racks)]
        for way in {r["growth"]: 0 for r in rows}
    }
    figure, panels = style.new_figure(title, 2, size=(11, 4.4))
    money = space.study.prices.money
    quantities = (
        ("cost", "spent on the network so far", money),
        ("cables_moved", "cables moved", "{:,.0f}".format),
    )
    for axes, (key, name, written) in zip(panels, quantities, strict=True):
        for number, (way, own) in enumerate(ways.items()):
            places = [phase + (number + 0.5) * 0.8 / len(ways) - 0.4 for phase in range(len(racks))]
            bars = axes.bar(
                places,
                [row[key] or 0 for row in own],
                0.8 / len(ways),
                label=way,
                edgecolor="white",
                hatch="//" * number,
            )
            axes.bar_label(
                bars, ["-" if row[key] is None else style.label(written(row[key])) for row in own], size=8
            )
        axes.set_xticks(range(len(racks)), [f"{count:,} racks" for count in racks])
        axes.set(title=name, yticks=[])
        axes.grid(visible=False)
    panels[0].legend()
    return figure


def pareto(space: DesignSpace, result: PlanResult, title: str) -> Figure:
    """Draw every design at its cost and performance, with the Pareto front, the target and the choice."""
    figure, (axes,) = style.new_figure(title, size=(11.5, 5.2))
    cost, prices = cost_key(result.designs), space.study.prices
    name, value, target = _performance_axis(space, result)
    plotted = [row for row in result.designs if row["of_target"] is not None and row[cost] is not None]

    def points(rows: Sequence[Row]) -> tuple[list[float], list[float]]:
        return [row[cost] for row in rows], [value(row) for row in rows]

    axes.step(
        *points(result.pareto), where="post", color=style.GREY, linewidth=1, label="the fastest for each cost"
    )
    for meets, text, colour, marker in (
        (True, "meets the targets", _BLUE, "o"),
        (False, "misses one", style.GREY, "x"),
    ):
        if rows := [row for row in plotted if row["meets"] == meets]:
            dots = axes.scatter(*points(rows), s=26, label=text, zorder=3, color=colour, marker=marker)
            style.name_points(dots, (named(row, space.choices) for row in rows))
    if (highlighted := result.chosen or result.nearest) in plotted and highlighted:
        text = "the choice" if result.chosen else "the nearest"
        axes.scatter(*points([highlighted]), s=190, facecolor="none", edgecolor=_RED, linewidth=2, label=text)
    axes.axhline(target, color=_RED, linestyle="--", linewidth=1, label="target")
    if (budget := space.table.caps().get(cost)) is not None:
        axes.axvline(budget, color=_ORANGE, linestyle=":", label="budget")
    front = result.pareto[:: -(-len(result.pareto) // _MOST_NAMED)]
    lettered = {row["number"]: row for row in [*front, highlighted] if row and row in plotted}
    _mark_with_letters(axes, space, sorted(lettered.values(), key=lambda row: row[cost]), points)
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda amount, _: style.label(prices.money(amount)) if amount >= 0 else "")
    )
    cost_name = "network cost" if cost == "cost" else "cost with the GPUs"
    axes.set_xlabel(f"{cost_name}{', at illustrative prices' * prices.illustrative}; left is cheaper")
    better = "higher" if name.startswith(("tokens", "bus")) else "lower"
    axes.set_ylabel(f"{name}\n{'in the worst condition; ' * (len(space.conditions) > 1)}{better} is faster")
    heights = [target, *points(plotted)[1]]
    if max(heights) > 5 * min(heights) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if max(heights) < 300 * min(heights) else (1,))
        )
        axes.yaxis.set_major_formatter("{x:,.6g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.07)
    figure.legend(loc="outside right center")
    return figure


def _mark_with_letters(
    axes: Axes,
    space: DesignSpace,
    rows: Sequence[Row],
    points: Callable[[Sequence[Row]], tuple[list[float], list[float]]],
) -> None:
    """Mark each design with a letter, and name it in the legend. Full names would overlap on the plot."""
    for number, (row, x, y) in enumerate(zip(rows, *points(rows), strict=True)):
        letter = chr(ord("A") + number)
        offset = (10, 11) if number % 2 else (10, -11)
        axes.annotate(letter, (x, y), xytext=offset, textcoords="offset points", va="center", weight="bold")
        axes.plot([], [], " ", label=fill(f"{letter}: {style.label(named(row, space.choices), 100)}", 58))


def _performance_axis(space: DesignSpace, result: PlanResult) -> tuple[str, Callable[[Row], float], float]:
    """Return the y axis's label, a function that gives a design's y value, and the target's y value.

    With one workload and one target, the axis is in the target's own unit, such as ms. Otherwise it is the
    time that a design takes, as a percentage of the time that its targets allow.
    """
    first, table = result.pareto[0], space.table
    if len(space.across) == 1 and not any(key.endswith(".time_s") for key in first):
        wanted = table.speeds_for(next(iter(table.job), ""))
        unit, per_second = style.time_unit(max(row["time_s"] or 0 for row in result.designs))
        for key, name, scale in (
            ("tokens_per_s", "tokens a second (thousands)", 1e-3),
            ("time_s", f"time ({unit})", per_second),
            ("busbw_bytes_per_s", "bus bandwidth (GB/s)", 1e-9),
        ):
            if list(wanted) == [key] and table.within_for(next(iter(table.job), "")) is None:
                return name, lambda row: row[key] * scale, wanted[key] * scale  # noqa: B023
    return "the slowest job's time over its target (%)", lambda row: 100 * row["of_target"], 100.0


def sensitivity(space: DesignSpace, result: PlanResult, title: str) -> Figure:
    """Draw how the design's time or cost changes at the low and the high end of each uncertain input."""

    def changes_choice(effect: Row) -> bool:
        return any(winner_at(space, result, effect, end) for end in ("low", "high"))

    shown = [effect for effect in result.sensitivity if matters(space, result, effect)] or result.sensitivity
    shown = [effect for number, effect in enumerate(shown) if number < _MOST_BARS or changes_choice(effect)]
    figure, (axes,) = style.new_figure(title, size=(9.5, 2.2 + 0.32 * len(shown)))
    for end, shift, colour, hatch in (("low", -0.19, _BLUE, ""), ("high", 0.19, _ORANGE, "//")):
        changes = [100 * (effect[f"change_at_{end}"] or 0) for effect in shown]
        places = [number + shift for number in range(len(shown))]
        bars = axes.barh(
            places, changes, 0.38, label=f"at its {end} end", edgecolor="white", color=colour, hatch=hatch
        )
        # A kind of price covers several parts, so it has no single value to write beside its bar.
        values = [style.label(cell(e[end]), 12) if e["affects"] == "time" else "" for e in shown]
        values = [
            "cannot run" if e[f"change_at_{end}"] is None else v for e, v in zip(shown, values, strict=True)
        ]
        axes.bar_label(bars, values, size=7.5, padding=3)
    names = [f"{style.label(input_name(result, e), 64)}{' *' if changes_choice(e) else ''}" for e in shown]
    axes.set_yticks(range(len(shown)), names)
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.8)
    axes.margins(x=0.12)
    axes.grid(axis="y", visible=False)
    whose = "chosen" if result.chosen else "nearest"
    if len({effect["system"] for effect in shown} - {""}) > 1:
        whose = "system's best"
    x_label = f"change in the {whose} design's time, or for prices its cost (%)"
    if any(map(changes_choice, shown)):
        x_label += "; * changes the choice"
    axes.set_xlabel(x_label)
    figure.legend(loc="outside right center")
    return figure
