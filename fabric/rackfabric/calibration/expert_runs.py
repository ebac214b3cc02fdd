"""Read a table of measured dispatches and combines, and predict each."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError, choose
from rackfabric.base.options import whole_number
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.run_scores import RunPoint
from rackfabric.calibration.run_table import Cells, RunColumns, read_run_table
from rackfabric.calibration.sweeps import Setup
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.gating import Gating
from rackfabric.collectives.names import DISPATCHERS, PER_DOMAIN
from rackfabric.questions.expert_curves import ExpertExchange, expert_points
from rackfabric.topology.transports import TRANSPORTS

PUBLISHED_EXPERT_RUNS = Path(__file__).parent / "data" / "experts.csv"
_FIGURE, _NIC_RATE = "time_us", "scale_out_gbps_per_gpu"
_MOST_OF_COUNT = {
    "ranks": limits.MAX_NAMED_RANKS,
    "domains": limits.MAX_RACKS,
    "tokens": limits.MAX_TOKENS,
    "hidden": limits.MAX_MODEL_WIDTH,
    "top_k": limits.MAX_EXPERTS,
    "experts": limits.MAX_EXPERTS,
    "domain_limit": limits.MAX_RACKS,
}
_COLUMNS = RunColumns(
    words=("source", "transport", "dispatcher", "router"),
    counts=tuple(_MOST_OF_COUNT),
    amounts=(_FIGURE, "bytes_per_value", _NIC_RATE),
    required=(
        "run_id",
        "system",
        "ranks",
        "domains",
        "phase",
        "tokens",
        "hidden",
        "top_k",
        "experts",
        _FIGURE,
    ),
)


class ExpertRun(NamedTuple):
    """One row of a table. A prediction uses only `setup`, `exchange` and `tokens`."""

    run_id: str
    where: str
    source: str
    setup: Setup
    exchange: ExpertExchange
    tokens: int
    time_us: float


@dataclass(frozen=True)
class ExpertPoint(RunPoint):
    """A measured dispatch or combine, in microseconds. Its `model` is its shape, in words."""

    source: str
    phase: str
    dispatcher: str
    ranks: int
    tokens: int

    @property
    def group(self) -> str:
        return self.source

    @property
    def series(self) -> str:
        return self.source


def read_expert_runs(path: Path) -> list[ExpertRun]:
    return read_run_table(path, _COLUMNS, _run)


def _run(cells: Cells, where: str) -> ExpertRun:
    for name, most in _MOST_OF_COUNT.items():
        whole_number(name, cells.get(name, 1), 1, most)
    ranks, domains, experts, top_k = (cells[name] for name in ("ranks", "domains", "experts", "top_k"))
    if ranks < domains:
        raise InputError(f"{ranks:,} ranks cannot lie in {domains:,} domains. Give at least one for each.")
    name = "moe-" + choose("phase", cells["phase"].lower().removeprefix("moe-"), ("dispatch", "combine"))
    dispatcher = choose("dispatcher", cells.get("dispatcher", PER_DOMAIN), DISPATCHERS)
    gating = Gating(experts, top_k, domain_limit=cells.get("domain_limit"))
    if choose("router", cells.get("router", "random"), ("random", "even")) == "even" and top_k <= ranks:
        # Such a router never picks two experts of one GPU, as if each GPU had only one.
        gating = Gating(min(experts, ranks), top_k, domain_limit=gating.domain_limit)
    setup = Setup(cells["system"], domains, ranks, name)
    if domains > 1:
        transport = choose("transport", cells["transport"], TRANSPORTS) if "transport" in cells else ""
        setup = Setup(cells["system"], domains, ranks, name, cells.get(_NIC_RATE), transport=transport)
    exchange = ExpertExchange(
        name, Dispatcher(dispatcher, gating), cells["hidden"], cells.get("bytes_per_value", 2.0)
    )
    return ExpertRun(
        cells["run_id"], where, cells.get("source", ""), setup, exchange, cells["tokens"], cells[_FIGURE]
    )


def predicted_point(run: ExpertRun, predictor: Predictor) -> ExpertPoint:
    planner, exchange = predictor.planner(run.setup), run.exchange
    [point] = expert_points(planner, exchange, [run.tokens], planner.cluster.spread_ranks(run.setup.ranks))
    result, gating = point.result, exchange.dispatcher.gating
    return ExpertPoint(
        run_id=run.run_id,
        system=planner.cluster.name,
        model=f"top {gating.top_k} of {gating.experts}, width {exchange.hidden}",
        has_experts=True,
        figure=_FIGURE,
        measured=run.time_us,
        predicted=result.time_s * 1e6,
        error=result.time_s * 1e6 / run.time_us - 1,
        low=result.time_low_s * 1e6,
        high=result.time_high_s * 1e6,
        fits=True,
        source=run.source,
        phase=exchange.name.removeprefix("moe-"),
        dispatcher=exchange.dispatcher.name,
        ranks=run.setup.ranks,
        tokens=run.tokens,
    )
