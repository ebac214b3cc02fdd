"""Time a dispatch or a combine over some numbers of tokens. These are the numbers behind `bench moe-*`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, choose
from rackfabric.base.options import checked, whole_number
from rackfabric.base.units import quoted
from rackfabric.collectives.catalog import lay_out
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.gating import Gating
from rackfabric.collectives.names import DISPATCH, DISPATCHERS, PER_DOMAIN
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.tasks import Collective, PlacedJob, Task
from rackfabric.questions.curves import BenchResult, Curve, CurvePoint, result_of, run_each
from rackfabric.workloads.llm.experts import dispatched_value_bytes, gating_of
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.llm.roofline import BF16_BYTES
from rackfabric.workloads.options import DEFAULT_BENCH_MODEL, DEFAULT_BENCH_TOKENS, ExpertBenchOptions

_SHAPE = ("hidden", "top_k", "experts")


@dataclass(frozen=True)
class ExpertResult(BenchResult):
    """A dispatch or a combine of `tokens` tokens from each rank, which have `size_bytes` together.

    Rates are a mean GPU's, in one direction. `wire_bytes_per_s`, which is also the bus bandwidth, is what
    its NICs carry or, in one domain, its scale-up links. `printed_bytes_per_s` is the rate as DeepEP prints
    it, which also counts the copies that stay behind. `bound_s` is that of this dispatcher's traffic.
    """

    dispatcher: str
    tokens: int
    hidden: int
    top_k: int
    experts: int
    bytes_per_value: float
    domain_limit: int | None
    domains: int
    wire_bytes_per_s: float
    printed_bytes_per_s: float
    scale_up_bytes_per_s: float


class ExpertExchange(NamedTuple):
    """What is timed: a dispatch or a combine, of tokens that have `hidden` values each."""

    name: str
    dispatcher: Dispatcher
    hidden: int
    bytes_per_value: float


def expert_curves(
    planner: Planner, name: str, given: Mapping[str, Any], ranks: int | None, label: str
) -> list[Curve]:
    """Return a sweep of tokens for each dispatcher. `given` has the `ExpertBenchOptions`."""
    options, gpus = checked(ExpertBenchOptions, given), planner.cluster.spread_ranks(ranks)
    gating, hidden, value_bytes = _shape(options, name, planner.cluster.seed)
    tokens, dispatchers, found = _token_counts(options["tokens"]), _dispatchers(options["dispatcher"]), []
    for dispatcher in dispatchers:
        exchange = ExpertExchange(name, Dispatcher(dispatcher, gating), hidden, value_bytes)
        own_label = f"{label}, {dispatcher}" if len(dispatchers) > 1 else label
        found.append(
            Curve(own_label, planner, gpus, dispatcher, expert_points(planner, exchange, tokens, gpus))
        )
    return found


def expert_points(
    planner: Planner, exchange: ExpertExchange, tokens: Sequence[int], gpus: Ints
) -> list[CurvePoint]:
    """Return a point for each number of tokens. Their results are `ExpertResult`s."""
    name, dispatcher, hidden, value_bytes = exchange
    everyone, domain, gating = np.arange(len(gpus))[None, :], planner.cluster.domain, dispatcher.gating
    works = [Collective(name, everyone, count * hidden * value_bytes, dispatcher) for count in tokens]
    jobs = [PlacedJob(name, gpus, [Task(name, work)]) for work in works]
    [(layout, _)] = lay_out(name, gpus[None, :], domain)
    to_domains, to_ranks = dispatcher.copies(layout)
    # The copies of a token that DeepEP counts, and those on each network, for the mean rank.
    printed = float((to_domains if layout.domains > 1 else to_ranks).sum())
    phases = planner.forms(works[0], gpus)[0][1].phases
    patterns = [leg.pattern for phase in phases for leg in phase.legs]
    inside = sum(float(pattern.staying(domain).leaves.sum()) for pattern in patterns) / len(gpus)
    across = sum(float(pattern.crossing(domain).leaves.sum()) for pattern in patterns) / len(gpus)
    points = []
    for count, job, run in zip(tokens, jobs, run_each(planner, jobs), strict=True):
        assert run.plan
        plain = result_of(planner, name, len(gpus), run)
        wire = (across if layout.domains > 1 else inside) * plain.algbw_bytes_per_s
        result = ExpertResult(
            **vars(replace(plain, busbw_bytes_per_s=wire)),
            dispatcher=dispatcher.name,
            tokens=count,
            hidden=hidden,
            top_k=gating.top_k,
            experts=gating.experts,
            bytes_per_value=value_bytes,
            domain_limit=gating.domain_limit,
            domains=layout.domains,
            wire_bytes_per_s=wire,
            printed_bytes_per_s=printed * plain.algbw_bytes_per_s,
            scale_up_bytes_per_s=inside * plain.algbw_bytes_per_s,
        )
        points.append(CurvePoint(result, run.plan.bottleneck, job, run.plan))
    return points


def _shape(options: ExpertBenchOptions, name: str, seed: int) -> tuple[Gating, int, float]:
    """Return the gating, the tokens' width and a value's bytes. What is given replaces a model's own."""
    hidden, top_k, experts = given = options["hidden"], options["top_k"], options["experts"]
    value_bytes: float = BF16_BYTES
    if options["bytes_per_value"] == 0:
        raise InputError("bytes_per_value is 0. Give a number above zero, such as 1 for FP8.")
    if options["model"] is None and any(given):
        if not (hidden and top_k and experts):
            raise InputError(
                f"{_SHAPE[given.index(None)]} is missing. Give hidden, top_k and experts, or a model."
            )
        gating = Gating(experts, top_k)
    else:
        shape = read_model(DEFAULT_BENCH_MODEL if options["model"] is None else options["model"])
        if shape.experts is None:
            raise InputError(f"{shape.name} has no experts. Give a mixture of experts, such as deepseek-v3.")
        gating, hidden = gating_of(shape.experts), hidden or shape.hidden
        if top_k or experts:  # The model's groups of experts may no longer fit.
            gating = Gating(experts or gating.experts, top_k or gating.top_k)
        if name == DISPATCH:
            value_bytes = dispatched_value_bytes(shape.stored_precision)
    gating = replace(gating, skew=options["skew"] or 0.0, domain_limit=options["domain_limit"], seed=seed)
    return gating, hidden, options["bytes_per_value"] or value_bytes


def _listed(given: object) -> list[Any]:
    """Return one value or several as a list, with any text cut at its commas."""
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [part for value in values for part in (value.split(",") if isinstance(value, str) else [value])]


def _dispatchers(given: object) -> list[str]:
    names = [
        choose("dispatcher", str(one).strip(), (*DISPATCHERS, "all")) for one in _listed(given or PER_DOMAIN)
    ]
    return list(DISPATCHERS if "all" in names else dict.fromkeys(names))


def _token_counts(given: object) -> list[int]:
    """Read counts such as 128, "128,4096" or "1:8192", which doubles."""
    counts = []
    for one in _listed(DEFAULT_BENCH_TOKENS if given is None else given):
        ends = [end.strip() for end in one.split(":")] if isinstance(one, str) else [one]
        if isinstance(one, str):
            # A leading zero is the rest of a number such as 4,096.
            if len(ends) > 2 or not all(
                end.isdecimal() and len(end) < 20 and end == str(int(end)) for end in ends
            ):
                raise InputError(
                    f"tokens has {quoted(one)}. Give whole numbers with no commas inside them, as in 4096, "
                    "a list such as 128,4096, or a doubling range such as 1:8192."
                )
            ends = list(map(int, ends))
        first, last = (whole_number("tokens", end, 1, limits.MAX_TOKENS) for end in (ends[0], ends[-1]))
        if first > last:
            raise InputError(f"the tokens {quoted(one)} must rise, as in 1:8192.")
        counts += [first << doublings for doublings in range((last // first).bit_length())]
    if not 0 < len(counts) <= limits.MAX_SIZES:
        raise InputError(f"give from 1 to {limits.MAX_SIZES:,} numbers of tokens, as in 1:8192.")
    return counts
