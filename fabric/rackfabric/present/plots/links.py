"""Figures of how busy the links are, and of what lies between each pair of GPUs."""

import numpy as np
from matplotlib.figure import Figure

from rackfabric.base.arrays import Floats, Ints
from rackfabric.present.plots import style
from rackfabric.questions.details.pairs import pair_map
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import TIERS

_MOST_MAPPED_GPUS = 144
_SAMPLE = (8, 12)  # racks, and GPUs of each, that stand for a larger cluster


def tier_utilization(cluster: Cluster, utilization: Floats, title: str) -> Figure:
    figure, (bars, spread) = style.new_figure(f"Link utilization: {title}", columns=2, size=(11, 4.2))
    working = cluster.link_health.whole() > 0
    tiers = {
        name: utilization[working & (cluster.wiring.link_tier == tier)] * 100
        for tier, name in enumerate(TIERS)
    }
    tiers = {name: used for name, used in tiers.items() if len(used)}
    share = np.linspace(0, 100, 2001)
    for row, (name, used) in enumerate(tiers.items()):
        colour = style.COLOURS[TIERS.index(name)]
        bars.barh(row, used.mean(), 0.55, color=colour)
        bars.plot(used.max(), row, "kD", label="busiest link" if row == 0 else None)
        bars.text(
            used.max() + 2.5, row, f"{used.mean():.0f}% mean, {used.max():.0f}% peak", va="center", size=8.5
        )
        levels = np.quantile(used, 1 - share / 100, method="nearest")
        spread.plot(
            share, levels, color=colour, linestyle=("-", "--", "-.", ":")[row % 4], linewidth=2, label=name
        )
    bars.set_yticks(range(len(tiers)), [f"{name}\n{len(used):,} links" for name, used in tiers.items()])
    bars.set(
        title="By tier",
        xlabel="payload over the run (% of raw rate)",
        xlim=(0, 150),
        xticks=range(0, 101, 20),
    )
    bars.invert_yaxis()
    bars.grid(axis="y", visible=False)
    spread.set(
        title="Every link, busiest first",
        xlabel="links of the tier (%)",
        ylabel="payload (% of raw rate)",
        ylim=(-2, 105),
    )
    if tiers:
        bars.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0.2)
        spread.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _mapped_gpus(cluster: Cluster) -> Ints:
    if cluster.gpus <= _MOST_MAPPED_GPUS or cluster.racks == 1:
        return np.arange(min(cluster.gpus, _MOST_MAPPED_GPUS))
    racks = np.linspace(0, cluster.racks - 1, _SAMPLE[0]).round()
    gpus = cluster.wiring.gpus
    stride = max((int(gpus.numbers.max()) + 1) // _SAMPLE[1], 1)
    return np.flatnonzero(np.isin(gpus.owners, racks) & (gpus.numbers % stride == 0))


def pair_maps(cluster: Cluster) -> Figure:
    gpus = _mapped_gpus(cluster)
    sample = f", {len(gpus)} of {cluster.gpus:,} GPUs" if len(gpus) < cluster.gpus else ""
    figure, panels = style.new_figure(f"Rank to rank on {cluster.name}{sample}", columns=2, size=(11, 5.1))
    latency_s, rate = pair_map(cluster, gpus)
    racks = cluster.wiring.gpus.owners[gpus]
    ticks = np.flatnonzero(np.diff(racks, prepend=-1)) if racks[-1] else np.arange(len(gpus))
    ticks = ticks[:: -(-len(ticks) // 9)]
    maps = [
        ("Wire latency", latency_s * 1e6, "us"),
        ("Bandwidth of one transfer alone", rate / 1e9, "GB/s, raw"),
    ]
    for axes, (name, values, unit) in zip(panels, maps, strict=True):
        highest = float(np.nan_to_num(values).max()) or 1.0
        figure.colorbar(
            axes.imshow(values, vmin=0, vmax=highest, interpolation="nearest"),
            ax=axes,
            label=unit,
            shrink=0.85,
        )
        axes.set(title=f"{name} (white: no path)", xlabel="receiving GPU", ylabel="sending GPU")
        axes.set_xticks(ticks, map(str, gpus[ticks]), rotation=45 * (gpus[-1] > 999))
        axes.set_yticks(ticks, map(str, gpus[ticks]))
        axes.grid(visible=False)
    return figure
