"""What each kind of part does to tenants when it fails, and when the failures come."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Floats, Ints, bit_mask, distinct_pairs, expand, offsets
from rackfabric.base.errors import InputError, NoAnswerError, note
from rackfabric.base.units import quoted
from rackfabric.library.interface import library_of
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.parts import Parts
from rackfabric.topology.wiring import NIC
from rackfabric.workloads.queue.clock import Failure
from rackfabric.workloads.queue.rates import CUT, FailureRate, ResilienceTable, random_stream

# A queue is given up once it has met this many times the failures of its own span, and this many more.
_MOST_SPANS, _EXTRA_FAILURES = 10, 20_000


@dataclass(frozen=True)
class FailingParts:
    """Parts that each fail once in `mtbf_s`. Part `part[i]` serves `gpu[i]`, and `part` ascends.

    `effect` is what each of their failures does; its time and GPUs are left blank.
    """

    name: str
    mtbf_s: float
    effect: Failure
    part: Ints
    gpu: Ints

    @property
    def parts(self) -> int:
        return int(self.part[-1]) + 1

    @property
    def per_s(self) -> float:
        return self.parts / self.mtbf_s


def stops_per_s(kinds: Sequence[FailingParts], cluster: Cluster, in_use: Bools) -> float:
    """Return how often a job on some GPUs is stopped."""
    spans_racks = np.ptp(cluster.wiring.gpus.owners[in_use]) > 0
    return sum(
        len(np.unique(kind.part[in_use[kind.gpu]])) / kind.mtbf_s
        for kind in kinds
        if not kind.effect.stalls and (spans_racks or not kind.effect.of_network)
    )


def failing_kinds(cluster: Cluster, table: ResilienceTable) -> list[FailingParts]:
    """Return the kinds of part that stop a queue's jobs. A cluster need not have all the default ones."""
    found = {}
    for rate in table.rates():
        try:
            found[rate.kind] = rate.kind.parts_of(cluster)
        except InputError:
            if table.part:
                raise
    kinds = []
    for rate in table.rates_of({kind: (len(parts), len(parts.gpus)) for kind, parts in found.items()}):
        if kind := failing_parts(cluster, found[rate.kind], rate, table.repair, drains=True):
            kinds.append(kind)
        elif table.part:
            note(f"Failures of {quoted(rate.kind.name)} stop no job, so the queue leaves them out.")
    return kinds


def failing_parts(
    cluster: Cluster, parts: Parts, rate: FailureRate, default_repair_s: float, drains: bool
) -> FailingParts | None:
    """Return what a kind of part does to tenants, or None if it only slows them.

    A site that `drains` gives no job a GPU with a dead NIC. Otherwise the job restarts there, and is slower.
    """
    if rate.effect == "slow" or (rate.mtbf_s is None and not 0 < rate.down < 1):
        return None
    repair_s = default_repair_s if rate.repair_s is None else rate.repair_s
    effect = Failure(0.0, 0, repair_s, stalls=rate.effect == "stall")
    if (is_gpu := (parts.member < cluster.gpus) & parts.of_nodes).any():
        part, gpu = parts.part[is_gpu], parts.member[is_gpu]
        if rate.is_per_gpu and repair_s:
            part, gpu = _with_their_hosts(cluster, part, gpu)
    else:
        part, gpu, of_network = _gpus_served(cluster, parts, only_by_nics=not rate.effect)
        if not len(part) or not (rate.effect or library_of(cluster).retries_dead_nics):
            return None
        takes_gpus = rate.effect == CUT or (drains and not rate.effect)
        effect = effect._replace(of_network=of_network, takes_gpus=takes_gpus)
    part, gpu, _ = distinct_pairs(np.unique(part, return_inverse=True)[1], gpu)
    mtbf_s = rate.mtbf_s or max(repair_s, 1.0) * (1 - rate.down) / rate.down
    return FailingParts(rate.kind.name + rate.cause, mtbf_s, effect, part, gpu)


def _with_their_hosts(cluster: Cluster, part: Ints, gpu: Ints) -> tuple[Ints, Ints]:
    """A GPU is repaired by taking out its whole tray, or its server."""
    if (rack := cluster.settings.rack) is None:
        return part, gpu
    hosts = cluster.wiring.hosts(rack.host_gpus)
    host = hosts.of_gpu[gpu]
    entry, nth = expand(hosts.sizes[host])
    return part[entry], hosts.first_gpu[host[entry]] + nth


def _gpus_served(cluster: Cluster, parts: Parts, only_by_nics: bool) -> tuple[Ints, Ints, bool]:
    """Return pairs of a switch or cable and a GPU that it serves, and whether it is of the scale-out network.

    A switch above the leaves serves every GPU. Cables there are dealt out evenly to the GPUs.
    """
    wiring, bundles = cluster.wiring, cluster.wiring.bundles
    gpu = np.minimum(bundles.source, bundles.target)
    is_at_gpu = (gpu < cluster.gpus) & (bundles.link_count > 0) & ((bundles.tier == NIC) | (not only_by_nics))
    if parts.of_nodes:
        part_of_node = np.full(wiring.node_count, -1)
        part_of_node[parts.member] = parts.part
        bundle = np.flatnonzero(is_at_gpu & (part_of_node[bundles.target] >= 0))
        part = part_of_node[bundles.target[bundle]]
    else:
        bundle = wiring.links.bundle[parts.member]
        part, bundle = parts.part[is_at_gpu[bundle]], bundle[is_at_gpu[bundle]]
    above = np.setdiff1d(part if only_by_nics else parts.part, part)
    if parts.of_nodes:
        served = np.tile(np.arange(cluster.gpus), len(above))
        above = np.repeat(above, cluster.gpus)
    else:
        served = np.arange(len(above)) * cluster.gpus // max(len(above), 1)
    return np.append(part, above), np.append(gpu[bundle], served), bool((bundles.tier[bundle] >= NIC).all())


def check_failure_count(kinds: Sequence[FailingParts], span_s: float) -> float:
    """Return the number of failures to expect in a span, with those whose repairs last into it."""
    expected = sum(kind.per_s * (span_s + kind.effect.repair_s) for kind in kinds)
    if expected > limits.MAX_FAILURES_IN_A_RUN:
        raise InputError(
            f"these rates make about {expected:,.0f} failures in a run, over the limit of "
            f"{limits.MAX_FAILURES_IN_A_RUN:,}. Shorten the duration, or lower the rates."
        )
    return expected


class FailureDraws:
    """Each kind of part has its own random stream, so designs meet the same failures."""

    def __init__(self, kinds: Sequence[FailingParts], seed: int) -> None:
        self._kinds = kinds
        self._streams = [random_stream(seed, kind.name) for kind in kinds]
        self._first = [offsets(np.bincount(kind.part)) for kind in kinds]
        self._repairs_s = np.array([kind.effect.repair_s for kind in kinds])
        self._served = cache(self._gpus_of)

    def _gpus_of(self, number: int, part: int) -> tuple[int, int]:
        """Return a part's GPUs as a set shifted down to 0, which is small on any cluster, and the shift."""
        first = self._first[number]
        served = self._kinds[number].gpu[first[part] : first[part + 1]]
        return bit_mask(served - served[0]), int(served[0])

    def runs(self, runs: int, duration_s: float) -> Iterator[list[Failure]]:
        """Yield the failures of some runs from time 0. Each starts with the usual parts under repair.

        The runs' numbers of failures are a stratified sample of Poisson's, so that means converge sooner.
        """
        from scipy.special import pdtrik

        counts = np.zeros((runs, len(self._kinds)), np.int64)
        for number, (kind, rng) in enumerate(zip(self._kinds, self._streams, strict=True)):
            quantiles = (rng.permutation(runs) + rng.random(runs)) / runs
            counts[:, number] = np.ceil(pdtrik(quantiles, kind.per_s * (duration_s + kind.effect.repair_s)))
        for of_run in counts:
            yield list(self._failures(of_run, -self._repairs_s, 0.0, duration_s, {}))

    def endless(self, start_s: float, span_s: float) -> Iterator[Failure]:
        """Yield failures from a time on, for a queue whose jobs would end within a span if none waited."""
        most = _MOST_SPANS * check_failure_count(self._kinds, span_s) + _EXTRA_FAILURES
        per_s, repaired_s = np.array([kind.per_s for kind in self._kinds]), dict[tuple[int, int], float]()
        from_s, drawn = start_s - self._repairs_s, 0
        for lap in count():
            end_s = start_s + span_s * 2**lap
            means = (per_s * (end_s - from_s)).tolist()
            counts = np.array([rng.poisson(mean) for rng, mean in zip(self._streams, means, strict=True)])
            yield from self._failures(counts, from_s, start_s, end_s, repaired_s)
            from_s, drawn = np.full(len(per_s), end_s), drawn + int(counts.sum())
            if drawn > most:
                raise NoAnswerError(
                    f"after {drawn:,} failures the queue has still not emptied: its jobs hardly ever get "
                    "enough working GPUs for long enough. Add GPUs, or lower the rates of failure."
                )

    def _failures(
        self,
        counts: Ints,
        from_s: Floats,
        start_s: float,
        end_s: float,
        repaired_s: dict[tuple[int, int], float],
    ) -> Iterator[Failure]:
        """Yield so many failures of each kind. One before `start_s` is still under repair then."""
        drawn = []
        for number in np.flatnonzero(counts).tolist():
            rng, size = self._streams[number], int(counts[number])
            times_s = rng.uniform(from_s[number], end_s, size).tolist()
            parts = rng.integers(self._kinds[number].parts, size=size).tolist()
            drawn += [(at_s, number, part) for at_s, part in zip(times_s, parts, strict=True)]
        for at_s, number, part in sorted(drawn):
            _, _, repair_s, takes_gpus, stalls, of_network = self._kinds[number].effect
            if not stalls:
                if at_s < repaired_s.get((number, part), at_s):
                    continue
                repaired_s[number, part] = at_s + repair_s
            gpus, shift = self._served(number, part)
            left_s = repair_s - max(start_s - at_s, 0.0)
            yield Failure(max(at_s, start_s), gpus << shift, left_s, takes_gpus, stalls, of_network)
