"""The cases of a resilience study: a baseline run of each design, then a run for each set of failed parts."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.arrays import Floats, Ints, sum_by
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import TrafficRecord
from rackfabric.engine.usage import link_bytes
from rackfabric.jobs.placed import place_jobs
from rackfabric.questions.run import PreparedScenario, prepare, run_benches
from rackfabric.studies.cases import Outcome, ScenarioSnapshot, failed
from rackfabric.topology.cluster import Fault
from rackfabric.topology.parts import Parts
from rackfabric.workloads.queue.rates import FailureRate, PartKind, random_stream

_ALL_TRIED_UP_TO = 16  # If a kind has no more parts than this, each is failed on its own.
_LOADS_TRIED = 6  # Otherwise one part is failed for each of this many heaviest loads in each tier.
_MOST_PARTS_NAMED = 8
FailedParts = tuple[tuple[PartKind, tuple[int, ...]], ...]  # each kind, with the indices of its failed parts
_cache = threading.local()  # Dask workers have several threads, which cannot share a planner.


@dataclass
class BuiltDesign:
    fingerprint: str
    prepared: PreparedScenario
    _parts: dict[PartKind, Parts] = field(default_factory=dict)

    def parts(self, kind: PartKind) -> Parts:
        if kind not in self._parts:
            self._parts[kind] = kind.parts_of(self.prepared.cluster)
        return self._parts[kind]


def built_design(snapshot: ScenarioSnapshot) -> BuiltDesign:
    """Return the design. The last one is cached, so that consecutive trials reuse its schedules."""
    cached: BuiltDesign | None = getattr(_cache, "design", None)
    if cached is None or cached.fingerprint != snapshot.fingerprint:
        cached = _cache.design = BuiltDesign(snapshot.fingerprint, prepare(snapshot.scenario_or_raise()))
    return cached


def clear_design_cache() -> None:
    _cache.design = None


class PartCount(NamedTuple):
    """How many parts of a kind a design has, and how many GPUs they hold in all.

    `representatives` are the parts to fail one at a time: each one's index, and the number of parts like it.
    """

    parts: int
    gpus: int
    representatives: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Baseline:
    """A design with nothing failed: its workloads' times, and the kinds of part that it has and lacks."""

    times_s: Sequence[float]
    approximations: Sequence[Approximation]
    seed: int
    domain_noun: str
    part_noun: str
    counts: Mapping[PartKind, PartCount]
    why_absent: Mapping[PartKind, str]

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "Baseline":
        counts = {PartKind(*kind): PartCount(*found) for kind, found in outcome["counts"]}
        why_absent = {PartKind(*kind): reason for kind, reason in outcome["why_absent"]}
        plain = {
            key: outcome[key] for key in ("times_s", "approximations", "seed", "domain_noun", "part_noun")
        }
        return cls(**plain, counts=counts, why_absent=why_absent)


def run_baseline(
    snapshot: ScenarioSnapshot,
    rated: Sequence[PartKind],
    singles: Sequence[PartKind],
    may_cut: Sequence[PartKind],
) -> Outcome:
    """Return a `Baseline` as JSON.

    Representatives are chosen for the `singles`, and for the kinds in `may_cut` that hold no GPUs.
    """
    design = built_design(snapshot)
    prepared = design.prepared
    if any(bench.cluster for bench in prepared.scenario.benches):
        raise InputError("a bench with its own `cluster` would escape the failures. Put that key in [vary].")
    times, transfers = _run(prepared, is_traced=True)
    carried_bytes = link_bytes(prepared.cluster, transfers)
    counts, why_absent = [], []
    for kind in dict.fromkeys([*singles, *rated]):
        try:
            parts = design.parts(kind)
        except InputError as error:
            why_absent.append((kind, str(error)))
            continue
        is_tried = kind in singles or (kind in may_cut and not len(parts.gpus))
        representatives = _representative_parts(parts, carried_bytes) if is_tried else []
        counts.append((kind, PartCount(len(parts), len(parts.gpus), representatives)))
    cluster = prepared.cluster
    nouns = {"domain_noun": cluster.settings.domain_noun, "part_noun": cluster.part_noun}
    return {**times, **nouns, "seed": cluster.seed, "counts": counts, "why_absent": why_absent}


def draw_trials(
    rates: Sequence[FailureRate], counts: Mapping[PartKind, int], trials: int, seed: int
) -> list[FailedParts]:
    """Return the parts that are down at each of `trials` independent random moments.

    Each rate has its own random stream, so more trials or another rate leave the earlier draws unchanged.
    """
    expected = trials * sum(rate.down * counts[rate.kind] for rate in rates)
    if expected > limits.MAX_DRAWN_FAILURES:
        raise InputError(
            f"these rates put about {expected:,.0f} parts down over all trials, over the limit of "
            f"{limits.MAX_DRAWN_FAILURES:,}. Use fewer trials, or lower rates."
        )
    streams = [random_stream(seed, rate.kind.name + rate.cause) for rate in rates]

    def draw() -> Iterator[tuple[PartKind, tuple[int, ...]]]:
        for rate, rng in zip(rates, streams, strict=True):
            if down := rng.binomial(counts[rate.kind], rate.down):
                yield rate.kind, tuple(sorted(rng.choice(counts[rate.kind], down, replace=False).tolist()))

    return [tuple(draw()) for _ in range(trials)]


def run_trial(snapshot: ScenarioSnapshot, down: FailedParts) -> Outcome:
    """Return each workload's time with these parts down for the whole run, and the first few parts' names."""
    design, faults, names = built_design(snapshot), [], []
    for kind, numbers in down:
        parts = design.parts(kind)
        dead = parts.only(np.bincount(numbers, minlength=len(parts)) > 0)
        faults.append(Fault(kind.name, dead))
        names += dead.only(np.arange(len(numbers)) < _MOST_PARTS_NAMED).names()
    try:
        times, _ = _run(_damaged(design.prepared, faults))
    except NoAnswerError as error:
        times = failed(error)
    return {**times, "names": names[:_MOST_PARTS_NAMED]}


def _damaged(prepared: PreparedScenario, faults: Sequence[Fault]) -> PreparedScenario:
    cluster, placed = prepared.cluster.with_faults(faults), prepared.placed
    if any(len(fault.parts.gpus) for fault in faults):
        # A job that asked for a count of GPUs is started on working ones, if there are enough.
        try:
            placed = place_jobs(cluster, prepared.jobs, prepared.faults, prepared.planner.sharing)
        except InputError as error:
            raise NoAnswerError(str(error)) from None
    return replace(prepared, planner=prepared.planner.under(cluster), placed=placed)


def _run(prepared: PreparedScenario, is_traced: bool = False) -> tuple[Outcome, list[TrafficRecord]]:
    """Return the workloads' `times_s` and `approximations`, and with `is_traced` all that they send."""
    timeline = run_jobs(prepared.planner, prepared.placed, prepared.faults)
    times_s, approximations = [run.compared_s for run in timeline.jobs], timeline.approximations
    transfers = list(timeline.sent) if is_traced else []
    for curve in run_benches(prepared):
        times_s.append(curve.largest.time_s)
        approximations += curve.largest.approximations
        if is_traced:
            transfers += curve.largest_run().sent
    return {"times_s": times_s, "approximations": in_order(approximations)}, transfers


def _representative_parts(parts: Parts, carried_bytes: Floats) -> list[tuple[int, int]]:
    """Choose the parts to fail one at a time. Return (index, number of parts it represents) pairs.

    If there are few parts, all are chosen. Otherwise they are grouped by tier and by the bytes they carry,
    and one part is chosen from each of the most heavily loaded groups in each tier.
    """
    if len(parts) <= _ALL_TRIED_UP_TO:
        return [(number, 1) for number in range(len(parts))]
    load_bytes, tier = _loads(parts, carried_bytes)
    share = np.round(load_bytes / (load_bytes.max() or 1), 6)
    groups, first, alike = np.unique(
        np.column_stack((tier, -share)), axis=0, return_index=True, return_counts=True
    )
    kept = np.arange(len(groups)) - np.searchsorted(groups[:, 0], groups[:, 0]) < _LOADS_TRIED
    return list(zip(first[kept].tolist(), alike[kept].tolist(), strict=True))


def _loads(parts: Parts, carried_bytes: Floats) -> tuple[Floats, Ints]:
    """Return the bytes that each part carries, and for a cable its tier."""
    wiring, tier = parts.wiring, np.zeros(len(parts), np.int64)
    both_ways = carried_bytes + carried_bytes[wiring.links.reverse]
    if parts.of_nodes:
        by_member = sum_by(wiring.bundles.source[wiring.links.bundle], both_ways, wiring.node_count)
    else:
        by_member, tier[parts.part] = both_ways, wiring.link_tier[parts.member]
    return sum_by(parts.part, by_member[parts.member], len(parts)), tier
