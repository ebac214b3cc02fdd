"""The cases of a resilience study: a baseline run of each design, then a run for each set of failed parts."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rackfabric.base.arrays import Floats, Ints, sum_by
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import Sent
from rackfabric.engine.usage import link_bytes
from rackfabric.jobs.placed import place_jobs
from rackfabric.questions.bench import largest_run
from rackfabric.questions.run import Prepared, prepare, run_benches
from rackfabric.studies.cases import Outcome, ScenarioSnapshot, failed
from rackfabric.studies.failures.rates import FailedParts
from rackfabric.topology.cluster import Fault
from rackfabric.topology.parts import Parts

ALL_TRIED_UP_TO = 16
_LOADS_TRIED = 6
_MOST_NAMED = 8
_cache = threading.local()  # Dask workers have several threads, which cannot share a planner.


@dataclass
class Design:
    fingerprint: str
    prepared: Prepared
    _parts: dict[str, Parts] = field(default_factory=dict)

    def parts(self, pattern: str) -> Parts:
        if pattern not in self._parts:
            grouped = re.fullmatch(r"(.*), (\d+) at a time", pattern, re.DOTALL)
            parts = self.prepared.cluster.find_parts(grouped[1] if grouped else pattern)
            self._parts[pattern] = replace(parts, part=parts.part // int(grouped[2])) if grouped else parts
        return self._parts[pattern]


def design_of(snapshot: ScenarioSnapshot) -> Design:
    """Return the built design. The last one is cached, so that consecutive trials reuse its schedules."""
    kept: Design | None = getattr(_cache, "design", None)
    if kept is None or kept.fingerprint != snapshot.fingerprint:
        kept = _cache.design = Design(snapshot.fingerprint, prepare(snapshot.scenario_or_raise()))
    return kept


def clear_design_cache() -> None:
    _cache.design = None


def run_baseline(
    snapshot: ScenarioSnapshot, rated: Sequence[str], singles: Sequence[str], may_cut: Sequence[str] = ()
) -> Outcome:
    """Run a design with nothing failed.

    Return its times, how many parts and GPUs match each pattern, and which are worth failing one at a time.
    """
    design = design_of(snapshot)
    prepared = design.prepared
    if any(bench.cluster for bench in prepared.table.bench):
        raise InputError("a bench with its own `cluster` would escape the failures. Put that key in [vary].")
    times_s, moved = _run(prepared, traced=True)
    counts, absent = {}, {}
    for pattern in (*rated, *singles):
        try:
            counts[pattern] = len(design.parts(pattern))
        except InputError as error:
            absent[pattern] = str(error)
    carried_bytes = link_bytes(prepared.cluster, moved)
    singles = [*singles, *(p for p in may_cut if counts.get(p) and not len(design.parts(p).gpus))]
    tried = {p: _representative_parts(design.parts(p), carried_bytes) for p in singles if counts.get(p)}
    seed = prepared.cluster.seed
    gpus = {pattern: len(design.parts(pattern).gpus) for pattern in counts}
    found = {"times_s": times_s, "counts": counts, "gpus": gpus, "absent": absent, "singles": tried}
    return found | {"seed": seed}


def trial(snapshot: ScenarioSnapshot, down: FailedParts) -> Outcome:
    """Return each workload's time with these parts down for the whole run, and the first few parts' names."""
    design, faults, names = design_of(snapshot), [], []
    for pattern, numbers in down:
        parts = design.parts(pattern)
        dead = parts.only(np.bincount(numbers, minlength=len(parts)) > 0)
        faults.append(Fault(pattern, dead))
        names += dead.only(np.arange(len(numbers)) < _MOST_NAMED).names()
    try:
        return {"times_s": _run(_damaged(design.prepared, faults))[0], "names": names[:_MOST_NAMED]}
    except NoAnswerError as error:
        return {**failed(error), "names": names[:_MOST_NAMED]}


def _damaged(prepared: Prepared, faults: Sequence[Fault]) -> Prepared:
    cluster, placed = prepared.cluster.with_faults(faults), prepared.placed
    if any(len(fault.parts.gpus) for fault in faults):
        # A job that asked for a count of GPUs is started on working ones, if there are enough.
        try:
            placed = place_jobs(cluster, prepared.jobs, prepared.faults, prepared.planner.sharing)
        except InputError as error:
            raise NoAnswerError(str(error)) from None
    return replace(prepared, planner=prepared.planner.under(cluster), placed=placed)


def _run(prepared: Prepared, traced: bool = False) -> tuple[list[float], list[Sent]]:
    timeline = run_jobs(prepared.planner, prepared.placed, prepared.faults)
    times_s, moved = [run.time_s for run in timeline.jobs], list(timeline.sent)
    for curve in run_benches(prepared):
        times_s.append(max(curve.results, key=lambda result: result.size_bytes).time_s)
        if traced:
            moved += largest_run(curve).sent
    return times_s, moved


def _representative_parts(parts: Parts, carried_bytes: Floats) -> list[tuple[int, int]]:
    """Choose the parts to fail one at a time. Return (index, number of parts it represents) pairs.

    If there are few parts, all are chosen. Otherwise they are grouped by tier and by the bytes they carry,
    and one part is chosen from each of the most heavily loaded groups in each tier.
    """
    if len(parts) <= ALL_TRIED_UP_TO:
        return [(number, 1) for number in range(len(parts))]
    load_bytes, tier = _loads(parts, carried_bytes)
    share = np.round(load_bytes / (load_bytes.max() or 1), 6)
    kinds, first, alike = np.unique(
        np.column_stack((tier, -share)), axis=0, return_index=True, return_counts=True
    )
    kept = np.arange(len(kinds)) - np.searchsorted(kinds[:, 0], kinds[:, 0]) < _LOADS_TRIED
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
