"""One command's answer as plain data, from which every way of showing or storing it is made."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rackfabric.base import __version__
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.options import SOFTWARE_NAMES
from rackfabric.base.units import format_time
from rackfabric.view.chart import Chart
from rackfabric.view.table import Table
from rackfabric.view.words import band_in_words

SCHEMA_VERSION = 1
_HEADLINE_SENTENCES = 3
_MOST_FAULTS_NAMED = 4
Columns = Mapping[str, list[Any]]  # a long CSV file, column by column


class KeyFigure(NamedTuple):
    """One of the few numbers at the top of a report. Under it stands its error `band`, or else a `note`."""

    label: str
    value: str
    note: str = ""
    band: str = ""

    @classmethod
    def of_time(cls, label: str, time_s: float, low_s: float = 0.0, high_s: float = 0.0) -> "KeyFigure":
        return cls(label, format_time(time_s), band=band_in_words(low_s, high_s))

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
        return cls(label, written(rate), band=" to ".join(ends))


@dataclass(frozen=True)
class ClusterSummary:
    """What an answer tells about a cluster that was simulated. The `caveats` go wherever the answer does.

    `faults` has a phrase for each faulty part's name. The rest is for `--out` alone: the report's table of
    `assumptions` and the `sources` that it cites, and the cluster's entry in inputs.json.
    """

    name: str
    software: str
    caveats: Sequence[str]
    faults: Mapping[str, str] = field(default_factory=dict)
    assumptions: Table | None = None
    sources: Sequence[str] = ()
    inputs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """Everything that a command prints, draws or writes. It holds no function and no cluster.

    `finding` is a list of sentences, of which the first `headline_sentences` lead everywhere. `data` is the
    JSON object and `rows` the CSV. A terminal shows the `short_tables`, by default the first of `tables`,
    and to fit one screen cuts their last rows, and those `warnings` that are a `MinorNote`.
    The first of `charts` is the main one, and None stands for a chart that was not asked for.
    `clusters` has the main one first. `warnings` are about this run alone. The faults that all `clusters`
    share, the `timed_faults` and the `cost_of_faults` are told before the finding.

    Only the report shows `key_figures`, `assumptions` and the `load_maps`. It and `--details` show the
    `reasons` and `doubts`. `files` are more files for `--out`, by name, and `inputs` go into inputs.json.
    """

    title: str
    finding: Sequence[str]
    data: Mapping[str, Any]
    rows: Sequence[Mapping[str, Any]]
    tables: Sequence[Table]
    short_tables: Sequence[Table] | None = None
    charts: Mapping[str, Chart | None] = field(default_factory=dict)
    clusters: Sequence[ClusterSummary] = ()
    warnings: Sequence[str] = ()
    key_figures: Sequence[KeyFigure] = ()
    reasons: Sequence[str] = ()
    doubts: Sequence[str] = ()
    assumptions: Sequence[Table] = ()
    load_maps: Sequence[Mapping[str, Any]] = ()
    files: Mapping[str, str | Columns] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    headline_sentences: int = _HEADLINE_SENTENCES
    timed_faults: Mapping[str, str] = field(default_factory=dict)
    cost_of_faults: str = ""

    @property
    def faults(self) -> dict[str, str]:
        """A phrase for each faulty part's name."""
        own = [cluster.faults for cluster in self.clusters] or [{}]
        shared = {name: words for name, words in own[0].items() if all(c.get(name) == words for c in own)}
        return shared | dict(self.timed_faults)

    @property
    def headline(self) -> str:
        phrases = list(self.faults.values())
        if len(phrases) > _MOST_FAULTS_NAMED:
            phrases[_MOST_FAULTS_NAMED - 1 :] = [f"and {len(phrases) - _MOST_FAULTS_NAMED + 1:,} more"]
        damage = f"{'Faults' if len(phrases) > 1 else 'Fault'}: {'; '.join(phrases)}." if phrases else ""
        return " ".join(filter(None, [damage, self.cost_of_faults, *self.finding[: self.headline_sentences]]))

    @property
    def rest_of_finding(self) -> str:
        return " ".join(self.finding[self.headline_sentences :])

    @property
    def explanation(self) -> list[str]:
        return list(filter(None, [self.rest_of_finding, *self.reasons]))

    @property
    def has_error_band(self) -> bool:
        return any(figure.band for figure in self.key_figures)

    @property
    def main_tables(self) -> Sequence[Table]:
        return self.tables[:1] if self.short_tables is None else self.short_tables

    @property
    def all_tables(self) -> list[Table]:
        """The main tables, and then the others."""
        return [*self.main_tables, *(table for table in self.tables if table not in self.main_tables)]

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for cluster in self.clusters for caveat in cluster.caveats))

    @property
    def software(self) -> list[str]:
        """The software of the clusters: "today", "tuned", both, or none if nothing was simulated."""
        return sorted({cluster.software for cluster in self.clusters})

    @property
    def footnotes(self) -> list[str]:
        """What a reader needs beside the numbers: which software they are for, and the caveats."""
        if not self.software:
            return self.caveats
        names = " and for ".join(SOFTWARE_NAMES[software] for software in self.software)
        return [f"Predicted for {names}.", *self.caveats]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self.warnings, *self.footnotes]))

    def chart(self, name: str | None = None) -> Chart:
        """Return one of the charts, by default the main one."""
        if not self.charts:
            raise InputError("there is nothing to plot in this result.")
        name = choose("plot", name, self.charts) if name else next(iter(self.charts))
        if (chart := self.charts[name]) is None:
            raise InputError(f"this result was made without its {name} plot. Run it with all_plots=True.")
        return chart

    def json(self) -> dict[str, Any]:
        return {
            **version_keys(),
            "software": " and ".join(self.software),
            **({"faults": list(self.faults)} if self.clusters else {}),
            **self.data,
            "notes": list(dict.fromkeys([*self.warnings, *self.caveats])),
        }

    def as_authored(self, finding: str, plots: Sequence[str], title: str = "") -> "Answer":
        """Put a scenario file's own `finding` before the computed one, and its `plots` first.

        Its `title` heads the answer and the main chart. The other charts keep their own points.
        """
        with located("plots"):
            first = [choose("plot", name, self.charts) for name in plots]
        sentences = re.split(r"(?<=\.) +(?=\S)", finding.strip()) if finding.strip() else []
        charts = {name: self.charts[name] for name in [*first, *self.charts]}
        if title and (main := charts.get(name := next(iter(charts), ""))):
            charts[name] = replace(main, title=title)
        return replace(
            self,
            title=title or self.title,
            finding=[*sentences, *self.finding],
            charts=charts,
            headline_sentences=min(len(sentences), self.headline_sentences) or self.headline_sentences,
        )


def version_keys() -> dict[str, Any]:
    """Return the keys that every stored JSON object starts with."""
    return {"schema_version": SCHEMA_VERSION, "rackfabric_version": __version__}
