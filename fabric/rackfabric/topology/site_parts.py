"""The parts of a real fabric, by the site's own names."""

from fnmatch import fnmatchcase

import numpy as np

from rackfabric.base.arrays import Ints, distinct
from rackfabric.base.errors import InputError, unknown
from rackfabric.formats.hostlist import expand_hosts
from rackfabric.topology.wiring import NIC, Wiring


def gpus_of_hosts(wiring: Wiring, hosts: str) -> Ints:
    """Return the GPUs of a host list such as `node[01-16]`, in its order."""
    if wiring.site is None:
        raise InputError("`hosts` names those of a real fabric. Give one with --fabric, or use `ranks`.")
    number, names = {name: n for n, name in enumerate(wiring.site.hosts)}, expand_hosts(hosts)
    for name in names or [hosts]:
        if name not in number:
            raise unknown("host", name, wiring.site.hosts)
    chosen = np.array([number[name] for name in dict.fromkeys(names)])
    return np.ravel(chosen[:, None] * wiring.site.host_gpus + np.arange(wiring.site.host_gpus))


def named_like(pattern: str, names: tuple[str, ...]) -> Ints:
    """Return the indices of the names that a host list or a shell pattern stands for, in any letter case."""
    text = pattern.strip().lower()
    if "*" in text or "?" in text:
        return np.flatnonzero([fnmatchcase(name.lower(), text) for name in names])
    wanted = {text, *(expand_hosts(text) if text.count("[") == text.count("]") else ())}
    found = np.flatnonzero([name.lower() in wanted for name in names])
    if len(found) and text not in (known := {name.lower() for name in names}):
        for name in sorted(wanted - known - {text})[:1]:
            raise unknown("name", name, names)
    return found


def cables_between(wiring: Wiring, nodes: Ints, others: Ints) -> Ints:
    """Return one link of each scale-out cable that joins two sets of nodes."""
    bundles = wiring.bundles
    joining = np.flatnonzero(
        np.isin(bundles.source, nodes) & np.isin(bundles.target, others) & (bundles.tier >= NIC)
    )
    links = wiring.links_of(joining)[0]
    return distinct(np.minimum(links, wiring.links.reverse[links]))[0]
