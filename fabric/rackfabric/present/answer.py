"""One command's answer, in every form that it can be shown or stored in."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rackfabric.base.errors import InputError, choose
from rackfabric.base.units import format_time
from rackfabric.base.version import __version__
from rackfabric.topology.cluster import Cluster

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCHEMA_VERSION = 1
SOFTWARE_NAMES = {"today": "today's software", "tuned": "tuned software"}


@dataclass(frozen=True)
class Table:
    """Text for people to read. Columns whose cells start with a digit are set flush right.

    The `spare` columns are left out where a terminal is too narrow for all.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    spare: Sequence[str] = ()

    @property
    def numeric_columns(self) -> list[bool]:
        return list(map(self.is_numeric, range(len(self.columns))))

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.rows if row[column] not in ("", "-")]
        return bool(cells) and all(cell.lstrip("+-$")[:1].isdigit() and len(cell) < 24 for cell in cells)


class KeyFigure(NamedTuple):
    """One of the few figures at the top of a report."""

    label: str
    value: str
    band: str = ""

    @classmethod
    def of_time(cls, label: str, time_s: float, low_s: float = 0.0, high_s: float = 0.0) -> "KeyFigure":
        band = band_in_words(low_s, high_s)
        return cls(label, format_time(time_s), band and f"likely {band}")

    @classmethod
    def of_rate(
        cls,
        label: str,
        rate: float,
        times_s: Sequence[float],
        written: Callable[[float], str] = "{:,.0f}".format,
    ) -> "KeyFigure":
        """Give a rate the band of the time that sets it. `times_s` are that time and its two ends."""
        time_s, low_s, high_s = times_s
        if not 0 < low_s < high_s:
            return cls(label, written(rate))
        ends = (written(float(f"{rate * time_s / end_s:.3g}")) for end_s in (high_s, low_s))
        return cls(label, written(rate), f"likely {' to '.join(ends)}")


def band_in_words(low_s: float, high_s: float) -> str:
    """Return "1.04 ms to 6.37 ms", or nothing if the band has no width."""
    ends = (format_time(float(f"{end_s:.3g}")) for end_s in (low_s, high_s))
    return " to ".join(ends) if high_s > low_s else ""


@dataclass(frozen=True)
class Answer:
    """`data` is the JSON object and `rows` the CSV. The first of `figures` is what --plot draws.

    `files` are further files for --out, by name. `clusters` are those simulated, the main one first:
    their caveats go wherever the answer does, and their figures into the report and inputs.json, beside
    `inputs`. `warnings` are about this run alone. `assumed` are more assumptions, for the report.

    The first sentences of `finding` lead everywhere. The report adds the `key_figures`, the `reasons`, the
    `doubts` and the `load_map`. A terminal shows only the tables in `short`, by default the first.
    """

    title: str
    finding: str
    data: Mapping[str, Any]
    rows: Sequence[Mapping[str, Any]]
    tables: Sequence[Table]
    figures: Mapping[str, Callable[[], "Figure"]] = field(default_factory=dict)
    files: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)
    clusters: Sequence[Cluster] = ()
    inputs: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    assumed: Sequence[Table] = ()
    key_figures: Sequence[KeyFigure] = ()
    reasons: Sequence[str] = ()
    doubts: Sequence[str] = ()
    short: Sequence[Table] | None = None
    load_map: Callable[[], Mapping[str, Any]] | None = None
    lead: int = 3  # sentences

    @property
    def headline(self) -> str:
        return " ".join(sentences(self.finding)[: self.lead])

    @property
    def rest_of_finding(self) -> str:
        return " ".join(sentences(self.finding)[self.lead :])

    @property
    def explanation(self) -> list[str]:
        return list(filter(None, [self.rest_of_finding, *self.reasons]))

    @property
    def has_error_band(self) -> bool:
        return any(figure.band.startswith("likely") for figure in self.key_figures)

    @property
    def main_tables(self) -> Sequence[Table]:
        return self.tables[:1] if self.short is None else self.short

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self.warnings, *self.footnotes]))

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for cluster in self.clusters for caveat in _caveats(cluster)))

    @property
    def software(self) -> str:
        """The software of the clusters: "today", "tuned", both, or nothing if none was simulated."""
        return " and ".join(sorted({cluster.settings.software for cluster in self.clusters}))

    @property
    def footnotes(self) -> list[str]:
        """What a reader needs beside the numbers: which software they are for, and the caveats."""
        names = [name for software, name in SOFTWARE_NAMES.items() if software in self.software]
        return [f"Predicted for {' and for '.join(names)}."] * bool(names) + self.caveats

    def figure(self, name: str | None) -> Callable[[], "Figure"]:
        """Return what draws one of the figures, by default the first."""
        if not self.figures:
            raise InputError("there is nothing to plot in this result.")
        return self.figures[choose("plot", name, self.figures) if name else next(iter(self.figures))]

    def json(self) -> dict[str, Any]:
        return {
            **stamp(),
            "software": self.software,
            **self.data,
            "notes": list(dict.fromkeys([*self.warnings, *self.caveats])),
        }


def drawn_by(module: str, function: str, *arguments: object) -> Callable[[], "Figure"]:
    """Return a figure of `plots` that is drawn, and matplotlib imported, only when it is asked for."""
    return lambda: getattr(import_module(f"rackfabric.present.plots.{module}"), function)(*arguments)


def limit_in_words(bottleneck: str) -> str:
    """Return a result's `bottleneck`, such as "nic: rack7's NICs", as part of a sentence."""
    tier, _, parts = bottleneck.partition(": ")
    if not parts or tier in ("scale-up", "nic", "hbm"):
        return parts or tier.replace("hbm", "HBM")
    return f"in the {tier} tier: {parts}"


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=\.) +(?=\S)", text) if text else []


def stamp() -> dict[str, Any]:
    """Return the keys that every stored JSON object starts with."""
    return {"schema_version": SCHEMA_VERSION, "rackfabric_version": __version__}


def _caveats(cluster: Cluster) -> Iterable[str]:
    if cluster.ideal:
        yield "Ideal: no latency or launch cost, and every efficiency is 1."
    out = cluster.settings.scale_out
    if out and out.leaf_ratio > 1 and out.design == "rail-only" and not cluster.wiring.role("spine"):
        yield "Oversubscription has no effect on a rail-only design whose rails each fit one switch."
    thinnest = out.leaf_ratio * out.spine_ratio if out else 1.0
    if (cluster.settings.halls.oversubscription or thinnest) < thinnest:
        yield f"A hall's own tiers are {thinnest:g}:1, so the fibre between halls is sized for that."
    library, figures = cluster.settings.library, cluster.topology.figures
    if library.software not in (None, cluster.settings.software):
        yield (
            f"library.algorithms = {library.algorithms} overrides the algorithms of "
            f"{SOFTWARE_NAMES[str(library.software)]}."
        )
    forced = [
        key
        for key in ("library.nccl_algo", "library.nccl_proto")
        if key in figures and figures[key].status == "user"
    ]
    if forced and cluster.settings.software == "tuned":
        yield "A forced NCCL algorithm or protocol has no effect on tuned software. Use --software today."
    if cluster.placed:
        yield from cluster.placed.notes
    if cluster.settings.caveat:
        yield cluster.settings.caveat
    if (
        cluster.topology.graph
        and not cluster.ideal
        and not any(key.startswith("library.") for key in cluster.topology.figures)
    ):
        yield "An imported graph has no library costs unless they are set: only its links' latencies count."


def counted(number: int, noun: str) -> str:
    """Return "1 rack" or "1,400 racks"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if noun.endswith('ch') else 's'}"
