"""Determine a sweep's collective, ranks and nodes from its log's text, its columns and the user's flags."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from rackfabric.base.errors import InputError
from rackfabric.base.units import quoted
from rackfabric.formats.logs.columns import ANY_RANKS, Clues, looks_like, possible_ranks
from rackfabric.formats.logs.run import COLLECTIVES, Device, Run, collective_of


class MissingFlagError(InputError):
    """The log lacks a fact that the user must supply with a flag."""


def infer_collective(run: Run, clues: Clues, flag: str | None, ranks: int | None, notes: list[str]) -> str:
    """Return the collective: the one the log names, or else the flag's, or else the only one that fits."""
    if run.test:
        named = collective_of(run.test)
        if named is None:
            raise InputError(
                f"the test {quoted(run.test)} is not modelled. Run one of: {', '.join(COLLECTIVES)}."
            )
        if flag not in (None, named):
            raise InputError(f"--collective is {flag}, but the log says {named}. Leave the flag out.")
        return named
    possible = [name for name in COLLECTIVES if _allows_several(possible_ranks(name, clues))]
    likely = [name for name in possible if looks_like(name, clues)]
    # Only on two ranks does all-reduce print the same bandwidths as send-recv.
    stated = _listed_ranks(run) or ranks
    if stated:
        likely = [name for name in likely if stated in possible_ranks(name, clues)] or likely
    if flag:
        if flag not in possible or (likely and flag not in likely and clues.reduces != _reduces(flag)):
            fit = f"those of {_either(likely or possible)}" if possible else "not its"
            raise InputError(f"--collective is {flag}, but the columns are {fit}. Check the flag.")
        if likely and flag not in likely:
            notes.append(f"Read as {flag}, as asked, though the columns look like {_either(likely)}.")
        return flag
    if len(likely) == 1:
        notes.append(f"The log does not name its collective; its columns are those of {likely[0]}.")
        return likely[0]
    if len(run.mentioned) == 1 and run.mentioned <= set(likely):
        notes.append(f"The collective, {min(run.mentioned)}, is taken from the command that the log shows.")
        return min(run.mentioned)
    if not possible and (_listed_ranks(run) == 1 or clues.factor[0] <= 0):  # One rank's busbw is zero.
        raise _one_rank()
    fit = f"fit {_either(likely or possible)}" if possible else "fit none"
    raise MissingFlagError(f"the log does not name its collective, and its columns {fit}. Give --collective.")


def infer_ranks(run: Run, possible: range, flag: int | None, notes: list[str]) -> int:
    """Return the number of ranks, which must be among the `possible` ones if the columns allow any."""
    possible = possible or ANY_RANKS
    listed = _listed_ranks(run)
    stated = next((n for n in (listed, *run.rank_claims) if n and n in possible), None)
    if stated is None and len(possible) == 1:
        stated = possible[0]
        but = f", though its list of ranks shows {listed}" if listed else ""
        notes.append(f"The log's columns tell that there were {stated} ranks{but}.")
    if stated == 1:
        raise _one_rank()
    if flag is not None and flag != stated:
        # The list of ranks may be truncated, so a larger --ranks is accepted if the columns allow it.
        only_listed = stated == listed and len(possible) > 1 and flag > (listed or 0)
        if flag not in possible or not (stated is None or only_listed):
            shown = stated or f"{possible[0]} to {possible[-1]}"
            raise InputError(f"--ranks is {flag}, but the log shows {shown} ranks. Check the flag.")
        if stated:
            notes.append(f"Read as {flag} ranks, as asked, though the log lists {stated}.")
        return flag
    if stated is None:
        bounded = possible[-1] < ANY_RANKS[-1]
        span = f" (its columns allow {possible[0]} to {possible[-1]})" if bounded else ""
        raise MissingFlagError(f"the log does not tell its number of ranks{span}. Give --ranks.")
    return stated


def check_groups(run: Run) -> None:
    """Refuse a split run whose groups differ in size, since its one table is a mean over all of them."""
    sizes = Counter(device.group for device in run.devices.values()).values()
    if len(set(sizes)) > 1 and not _has_gaps(run):
        raise InputError(
            f"the run was split into groups of {min(sizes)} to {max(sizes)} ranks, and its times are a mean "
            "over them all. Choose an NCCL_TESTS_SPLIT that gives equal groups, or, if the list of ranks was "
            "cut short, give the whole log."
        )


def groups_of(run: Run, ranks: int, notes: list[str]) -> tuple[tuple[int, ...], ...]:
    """Return the ranks of each group of a split run; none if it was not split, or its list does not tell.

    Ranks are numbered host by host, as a prediction places them, even if the launcher dealt them in turn.
    """
    hosts: dict[str, list[Device]] = {}
    for rank in sorted(run.devices):
        hosts.setdefault(run.devices[rank].host, []).append(run.devices[rank])
    groups: dict[int, list[int]] = {}
    for place, device in enumerate(chain.from_iterable(hosts.values())):
        groups.setdefault(device.group, []).append(place)
    if len(groups) < 2:
        return ()
    if any(len(group) != ranks for group in groups.values()) or _has_gaps(run):
        notes.append(
            "The run was split, but its list of ranks is shortened, so one group is predicted alone. "
            "Give the whole log to predict them all at once."
        )
        return ()
    notes.append(f"The run was split into {len(groups)} groups that ran at once, and all are predicted so.")
    return tuple(map(tuple, groups.values()))


def infer_nodes(run: Run, ranks: int, flag: int | None, notes: list[str]) -> int | None:
    """Return the number of hosts: the flag's, or else the log's, or None if neither tells."""
    devices = run.devices if len(run.devices) == ranks else _first_group(run)
    groups = len({device.group for device in run.devices.values()})
    stated = run.node_claim if run.node_claim and 0 < run.node_claim <= ranks else None
    if len(devices) == ranks:
        # The same GPU twice means that containers on different hosts share a name.
        distinct = len(set(devices.values())) == ranks and all(device.host for device in devices.values())
        stated = len({device.host for device in devices.values()}) if distinct else stated
    elif stated is None and groups == 1:
        stated = _nodes_from_some_ranks(devices, ranks)
        if stated and flag is None:
            notes.append(f"The list of ranks is shortened; the part shown implies {stated} nodes.")
    if flag is None:
        return stated
    if flag > ranks:
        raise InputError(f"--nodes is {flag}, which is more than the log's {ranks} ranks. Check the flag.")
    if stated not in (None, flag):
        notes.append(f"Read as {flag} nodes, as asked, though the log shows {stated}.")
    return flag


def gpu_name(run: Run) -> str | None:
    """Return the name that most of the listed GPUs have."""
    names = Counter(device.name for device in run.devices.values() if device.name)
    return names.most_common(1)[0][0] if names else None


def _has_gaps(run: Run) -> bool:
    return set(run.devices) != set(range(len(run.devices)))


def _first_group(run: Run) -> dict[int, Device]:
    first = run.devices[min(run.devices)].group if run.devices else 0
    return {rank: device for rank, device in run.devices.items() if device.group == first}


def _listed_ranks(run: Run) -> int | None:
    group = _first_group(run)
    if len(group) < len(run.devices):
        return len(group)
    return max(group) + 1 if group else None


def _nodes_from_some_ranks(devices: dict[int, Device], ranks: int) -> int | None:
    """Infer the number of nodes from an incomplete list of ranks.

    Return None unless exactly one layout, with equal blocks of consecutive ranks on each node, matches it.
    """
    numbered = len({device.number for device in devices.values()}) > 1
    hosts = len({device.host for device in devices.values()})

    def agrees(per_node: int) -> bool:
        placed = {(rank // per_node, device.host) for rank, device in devices.items()}
        in_order = not numbered or all(device.number == rank % per_node for rank, device in devices.items())
        return in_order and len(placed) == hosts == len({node for node, _ in placed})

    layouts = [n for n in range(1, min(ranks, 1024) + 1) if ranks % n == 0 and agrees(n)]
    return ranks // layouts[0] if len(layouts) == 1 and max(devices) < ranks else None


def _allows_several(ranks: range) -> bool:
    return bool(ranks) and ranks[-1] > 1


def _reduces(collective: str) -> bool:
    return "reduce" in collective


def _either(names: Iterable[str]) -> str:
    return " or ".join(names)


def _one_rank() -> InputError:
    return InputError(
        "the run had one rank, so nothing crossed a link. "
        "Run it with -g above 1, or built with MPI=1 under mpirun."
    )
