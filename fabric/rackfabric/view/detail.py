"""How much of an answer to work out. Showing an answer never simulates, so this is decided beforehand."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from rackfabric.base.errors import folded
from rackfabric.view.chart import Chart

# On a larger cluster, the charts that time every algorithm or look at every link take many seconds.
MOST_GPUS_WITH_ALL_PLOTS = 10_000


@dataclass(frozen=True)
class Detail:
    """Which costly charts are wanted, and whether the files and the load map of `--out` are."""

    all_plots: bool = False
    main_plot: bool = False
    named_plots: frozenset[str] = frozenset()
    files: bool = False

    @classmethod
    def for_python(cls, all_plots: bool | None, gpus: int) -> "Detail":
        """Return what a public function works out, given its option `all_plots` and the cluster's size."""
        return cls(gpus <= MOST_GPUS_WITH_ALL_PLOTS if all_plots is None else all_plots, main_plot=True)

    def led_by(self, plots: Iterable[str]) -> "Detail":
        """Return the detail for a scenario whose author has put these plots first."""
        return replace(self, named_plots=self.named_plots | set(plots)) if self.main_plot else self

    def wants(self, plot: str) -> bool:
        return self.all_plots or folded(plot) in map(folded, self.named_plots)

    def build(self, charts: Mapping[str, Chart | Callable[[], Chart]]) -> dict[str, Chart | None]:
        """Return an answer's `charts`, the main one first. A costly one is given as its function."""
        built: dict[str, Chart | None] = {}
        for name, chart in charts.items():
            is_wanted = self.wants(name) or (self.main_plot and not built)
            built[name] = chart if isinstance(chart, Chart) else chart() if is_wanted else None
        return built


EVERYTHING = Detail(all_plots=True, main_plot=True, files=True)
