"""Every test as one observation: which GPUs ran it, which tiers it kept busy, and what it reached."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import log2

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.base.errors import InputError
from rackfabric.calibration.evidence import Evidence
from rackfabric.calibration.fleet import Fleet, Prediction
from rackfabric.calibration.pass_marks import ONE_TIER_SHARE, slowest_allowed_s
from rackfabric.calibration.sweeps import Setup
from rackfabric.calibration.tiers import ON_NICS
from rackfabric.collectives.catalog import bus_factor
from rackfabric.formats.logs import FailedRun, Participants, Sweep
from rackfabric.formats.logs.causes import StatedCause
from rackfabric.formats.logs.perftest import PerftestRun
from rackfabric.formats.logs.run import LoggedGpu
from rackfabric.topology.gpu_names import preset_of_gpu

_LEVELLED_OFF_POWER = 30  # The rate has levelled off at 2**30 bytes, so all larger tests are peers.


@dataclass(frozen=True, eq=False)
class Observation:
    """GPU i is number `slots[i]` of `gpu_hosts[i]`, and number `places[i]` of the cluster if that is known.

    `busy` is their `busy_shares`. Observations with one `kind` are peers. `rate` is the bus bandwidth at the
    largest size, and 0 if the test failed. `expected` and `least` are 0 if there is no prediction.
    """

    source: str
    name: str  # the collective, or perftest's variant
    gpu_hosts: list[str]
    slots: list[int]
    places: Ints | None
    busy: Floats
    kind: Hashable = None
    size_bytes: float = 0.0
    rate: float = 0.0
    expected: float = 0.0
    least: float = 0.0
    sweep: Sweep | None = None
    setup: Setup | None = None  # if the sweep was predicted
    perftest: PerftestRun | None = None
    adapter: str = ""  # perftest's, if it is not known which GPU has it
    failure: str = ""
    error: str = ""  # of a failed run, in the library's words
    groups: tuple[tuple[int, ...], ...] = ()  # of a split run
    forced: tuple[tuple[str, str], ...] = ()  # the library's variables
    stated_causes: tuple[StatedCause, ...] = ()

    @property
    def hosts(self) -> list[str]:
        return [host for host in dict.fromkeys(self.gpu_hosts) if host]

    @property
    def shape(self) -> tuple[str, int, int]:
        """What a failed run has in common with its peers: its test, and its numbers of ranks and hosts."""
        return self.name, len(self.slots), len(self.hosts)


def observe(evidence: Evidence, fleet: Fleet, notes: list[str]) -> list[Observation]:
    """Return the observations. `notes` gets what was assumed in predicting them."""
    busy_of: dict[Prediction, Floats] = {}
    observations = []
    for done, sweep in enumerate(evidence.sweeps):
        progress.report("predicting", done, len(evidence.sweeps))
        observations.append(_of_sweep(sweep, fleet, busy_of, notes))
    observations += _of_failures(evidence.failed, observations, fleet)
    best_rate = max((run.rate_bytes_per_s for run in evidence.perftests), default=0.0)
    if evidence.perftests and fleet.system:
        settings = fleet.tiers.cluster.settings if fleet.tiers else fleet.settings(fleet.system)
        if out := settings.scale_out:
            best_rate = out.port_rate * out.efficiency
    return observations + [_of_perftest(run, best_rate, fleet) for run in evidence.perftests]


def _without_prediction(source: str, name: str, run: Participants, fleet: Fleet) -> Observation:
    """Return an observation that is taken to fill its scale-up links in one host, and else its NICs."""
    hosts, places = [gpu.host for gpu in run.gpus], fleet.places(run)
    leaves_host, tiers = len(set(hosts)) > 1, fleet.tiers
    crosses = [not leaves_host, leaves_host, False, False]
    if tiers and places is not None:
        leaves_domain = len(set(tiers.cluster.domain[places].tolist())) > 1
        # A ring or a split run stays on its rails, so only GPUs of one slot count as partners.
        partners = places[tiers.wiring.gpus.numbers[places] == tiers.wiring.gpus.numbers[places[0]]]
        partners = partners if len(partners) == len(set(hosts)) else places
        above = [
            leaves_domain and len(set(level[partners].tolist())) > 1 for level in (tiers.leaf, tiers.pod)
        ]
        crosses = [not leaves_domain, leaves_domain, *above]
    busy = np.repeat(np.array(crosses, np.float64)[:, None], len(hosts), axis=1)
    return Observation(source, name, hosts, fleet.slots(run), places, busy, stated_causes=run.stated_causes)


def _of_sweep(sweep: Sweep, fleet: Fleet, busy_of: dict[Prediction, Floats], notes: list[str]) -> Observation:
    size_bytes, run = float(sweep.size_bytes[-1]), sweep.participants
    shape = sweep.collective, sweep.ranks, len(sweep.groups), sweep.nodes, sweep.forced, sweep.aggregated
    system = preset_of_gpu(sweep.gpu_name)
    basic = replace(
        _without_prediction(sweep.source, sweep.collective, run, fleet),
        kind=(*shape, system or sweep.gpu_name, min(round(log2(size_bytes)), _LEVELLED_OFF_POWER)),
        size_bytes=size_bytes,
        sweep=sweep,
        groups=sweep.groups,
        forced=sweep.forced,
        rate=size_bytes / float(sweep.time_s[-1]) * bus_factor(sweep.collective, sweep.ranks),
    )
    if not fleet.knows_system(sweep):
        return basic
    try:
        largest = replace(sweep, size_bytes=sweep.size_bytes[-1:], time_s=sweep.time_s[-1:])
        measured = fleet.measured(largest, system=fleet.system if sweep.gpu_name is None else None)
        prediction = fleet.predict(measured)
    except InputError as error:
        notes.append(
            f"Some runs are held only against their peers: {str(error).removeprefix(f'{sweep.source}: ')}"
        )
        return replace(basic, kind=(basic.kind, "refused"))
    notes += measured.notes[len(sweep.notes) :]
    places, [result] = fleet.places_of(sweep), prediction.results
    if prediction not in busy_of:
        busy_of[prediction] = prediction.busy_shares(None if places is None else fleet.tiers)
    busy = busy_of[prediction]
    if busy.shape[1] != len(run.gpus):  # The log lists only some of its ranks.
        busy = np.repeat(busy.max(axis=1, keepdims=True), len(run.gpus), axis=1)
    return replace(
        basic,
        kind=(basic.kind, measured.setup.domains > 1, prediction.is_one_tier),
        places=places,
        busy=busy if len(run.gpus) else busy_of[prediction].max(axis=1, keepdims=True),
        expected=result.busbw_bytes_per_s,
        least=result.busbw_bytes_per_s * result.time_s / slowest_allowed_s(result, prediction.is_one_tier),
        setup=measured.setup,
    )


def _of_failures(
    runs: Sequence[FailedRun], finished: Sequence[Observation], fleet: Fleet
) -> list[Observation]:
    """A failed run is taken to cross only the NICs that the finished runs of its shape use.

    Otherwise a NIC that such runs leave idle would be in all their failures and none of their passes.
    """
    uses_nics: dict[Hashable, Bools] = {}
    for test in finished if runs else ():
        if test.slots and (used := test.busy[ON_NICS] > 0).any():
            uses_nics[test.shape] = used | uses_nics.get(test.shape, False)
    failed = []
    for run in runs:
        test = _without_prediction(run.source, run.collective or "run", run.participants, fleet)
        test.busy[ON_NICS] *= uses_nics.get(test.shape, True)
        test = replace(test, size_bytes=run.size_bytes, groups=run.groups, forced=run.forced)
        failed.append(replace(test, failure=run.reason, error=run.error))
    return failed


def _of_perftest(run: PerftestRun, best_rate: float, fleet: Fleet) -> Observation:
    slots = [fleet.slot_of_adapter(host, run.adapter) for host in run.hosts]
    gpus = tuple(LoggedGpu(host, slot or 0) for host, slot in zip(run.hosts, slots, strict=True))
    memory, ways = "GPU" if run.uses_gpu_memory else "host", "both ways" if run.is_both_ways else "one way"
    basic = _without_prediction(run.source, f"perftest, {memory} memory, {ways}", Participants(gpus), fleet)
    is_placed = None not in slots and basic.places is not None
    busy = basic.busy if is_placed else np.repeat([[0.0], [1.0], [0.0], [0.0]], max(len(gpus), 1), axis=1)
    # A small message does not fill a NIC, whatever its health.
    expected = best_rate if run.size_bytes >= 2**16 else 0.0
    return replace(
        basic,
        places=basic.places if is_placed else None,
        busy=busy,
        kind=(basic.name, min(run.size_bytes, 2**16)),
        size_bytes=run.size_bytes,
        rate=run.rate_bytes_per_s,
        expected=expected,
        least=expected * ONE_TIER_SHARE,
        perftest=run,
        adapter="" if is_placed else run.adapter,
        failure="" if run.rate_bytes_per_s else "gave no result",
    )
