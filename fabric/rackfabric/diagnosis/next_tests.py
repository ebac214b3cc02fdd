"""The tests that would tell tied suspects apart, or confirm a cause."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.tiers import ON_NICS
from rackfabric.diagnosis.candidates import WHOLE_HOST
from rackfabric.diagnosis.commands import SIZE_BYTES, mpirun_command
from rackfabric.diagnosis.known_causes import KnownCause
from rackfabric.diagnosis.observations import Observation
from rackfabric.diagnosis.search import Explanation
from rackfabric.diagnosis.suspects import Suspect
from rackfabric.formats.hostlist import compress_hosts
from rackfabric.formats.logs.run import COLLECTIVES

_MOST_SEPARATED = 8
_PORTS = "iblinkinfo --switches-only; ibqueryerrors  # on Ethernet, read the switches' port counters"


@dataclass(frozen=True)
class NextTest:
    hosts: list[str]
    command: str
    purpose: str


class Lead(NamedTuple):
    """A suspect, the worst test that it explains, and the tests to run next."""

    suspect: Suspect
    worst: Observation
    next_tests: list[NextTest]


def each_command_once(tests: Sequence[NextTest]) -> list[NextTest]:
    """Return one test for each command, with all the purposes that it serves."""
    alike: dict[str, list[NextTest]] = {}
    for test in tests:
        alike.setdefault(test.command, []).append(test)
    return [
        replace(own[0], purpose="; ".join(dict.fromkeys(test.purpose for test in own)))
        for own in alike.values()
    ]


def _command(like: Observation, hosts: Sequence[str], slots: Sequence[int]) -> str:
    """Return the command of a test like an earlier one, on the same GPUs of each of some hosts."""
    is_split = bool(like.groups) and len(hosts) > 1
    return mpirun_command(
        like.name if like.name in COLLECTIVES else "all-reduce",
        [host for host in hosts for _ in slots],
        list(slots) * len(hosts),
        dict(like.forced),
        split=len(slots) if is_split else 1,
        size_bytes=int(like.size_bytes) if like.size_bytes and not like.perftest else SIZE_BYTES,
    )


def _slots(test: Observation, host: str) -> list[int]:
    return [slot for own, slot in zip(test.gpu_hosts, test.slots, strict=True) if own == host]


def rerun(test: Observation, purpose: str, more: Mapping[str, str] = {}) -> NextTest:
    hosts = test.hosts
    if test.perftest:
        return NextTest(hosts, _perftest(hosts[0], hosts[-1], shlex.quote(test.perftest.adapter)), purpose)
    collective = test.name if test.name in COLLECTIVES else "all-reduce"
    groups = test.groups or [range(len(test.slots))]
    ranks = [rank for nth in zip(*groups, strict=True) for rank in nth]
    command = mpirun_command(
        collective,
        [test.gpu_hosts[rank] for rank in ranks],
        [test.slots[rank] for rank in ranks],
        {**dict(test.forced), **more},
        split=len(groups),
        size_bytes=int(test.size_bytes) or SIZE_BYTES,
    )
    return NextTest(hosts, command, purpose)


def _perftest(server: str, client: str, adapter: str) -> str:
    """`adapter` must already be quoted for the shell."""
    one, other = shlex.quote(server), shlex.quote(client)
    test = f"ib_write_bw -d {adapter} -b --report_gbits"
    return (
        f"echo server={one} client={other}; mpirun -np 1 -H {one} {test} > /dev/null & sleep 2; "
        f"mpirun -np 1 -H {other} {test} {one}; wait"
    )


def confirming_test(known: KnownCause, test: Observation) -> NextTest:
    purpose, hosts = f"confirm: {known.cause}", test.hosts
    if not hosts:
        rerun_test = "NCCL_DEBUG=INFO THE_SAME_COMMAND 2>&1 | " if known.is_rerun else ""
        return NextTest([], rerun_test + known.command, purpose)
    if known.is_rerun:
        again = rerun(test, purpose, {"NCCL_DEBUG": "INFO"})
        return NextTest(hosts, f"{again.command} 2>&1 | {known.command}", purpose)
    return NextTest(
        hosts[:1],
        shlex.join(["mpirun", "-np", "1", "-H", hosts[0], "sh", "-c"]) + f' "{known.command}"',
        purpose,
    )


def separating_tests(
    suspect: Suspect,
    options: Sequence[Explanation],
    worst: Observation,
    sound_hosts: Sequence[str],
    fleet: Fleet,
) -> Iterator[NextTest]:
    """Yield the fewest tests that tell which of a suspect's parts it is."""
    if suspect.kind == "between" or (suspect.kind == "cluster" and worst.hosts):
        yield NextTest(
            worst.hosts[:1], _PORTS, "confirm: see which switches' ports are down, slow or in error"
        )
        return
    if not suspect.is_tied or not worst.hosts:
        return
    hosts = list(dict.fromkeys(option.part.host for option in options if option.part.host))
    on_network = bool(worst.busy[ON_NICS].any())
    partner = next((host for host in sound_hosts if fleet.are_apart(host, hosts or worst.hosts)), None)
    if on_network and partner is None:
        loopback = _perftest(worst.hosts[0], worst.hosts[0], '"$nic"')
        yield NextTest(
            worst.hosts[:1], _for_each_nic(worst.hosts[0], loopback), "test one host's NICs by themselves"
        )
        return
    partners = [partner] if on_network and partner else []
    if len(hosts) > 1 and all(option.part.kind in WHOLE_HOST for option in options):
        # Each test holds half of the hosts, so that their results spell the slow one's number in binary.
        for bit in range((len(hosts) - 1).bit_length()):
            half = [host for number, host in enumerate(hosts) if not number >> bit & 1]
            command = _command(
                worst, half + partners, _slots(worst, half[0]) or _slots(worst, worst.hosts[0])
            )
            yield NextTest(half + partners, command, f"slow or failing if it is {compress_hosts(half)}")
        return
    in_hosts = [option.part for option in options if option.part.host]
    for part in in_hosts[: min(len(options) - 1, _MOST_SEPARATED)]:  # The last is told by elimination.
        slots = [part.number] if part.number >= 0 and partners else _slots(worst, part.host) or [0]
        name = part.host if part.number < 0 else f"{part.host}/gpu{part.number}"
        yield NextTest(
            [part.host, *partners], _command(worst, [part.host, *partners], slots), f"slow if it is {name}"
        )
    if partner and (len(options) == 1 or not hosts) and options[0].part.kind in ("GPU's NICs", "leaf"):
        host = (hosts or worst.hosts)[0]
        command = _for_each_nic(host, _perftest(host, partner, '"$nic"'))
        yield NextTest([host, partner], command, "tell which NIC, and so which plane")
    elif not hosts:
        yield NextTest(
            worst.hosts[:1], _PORTS, "no test tells these switches apart: read their ports' speeds and errors"
        )


def _for_each_nic(host: str, command: str) -> str:
    return f"for nic in $(mpirun -np 1 -H {shlex.quote(host)} ls /sys/class/infiniband); do {command}; done"
