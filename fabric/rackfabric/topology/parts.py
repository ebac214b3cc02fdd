"""Find the parts that a name stands for: `rack0/gpu5`, `rack*/gpu[0-3]/nic1`, `scale-out-links@0.5%`.

`server0` and `node0` are other spellings of `rack0`.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial

import numpy as np

from rackfabric.base.arrays import Bools, Ints, distinct, distinct_pairs
from rackfabric.base.errors import InputError, unknown
from rackfabric.base.units import parse_share, quoted
from rackfabric.formats.hostlist import expand_hosts
from rackfabric.topology.settings import Settings
from rackfabric.topology.wiring import NIC, SCALE_UP, Nodes, SiteNames, Wiring

_COMPUTE = "/compute"
_OTHER_NAMES = ["rack0/gpu0/compute", "scale-up-links", "scale-out-links"]
# Nodes or links in ascending order, and the numbers in each one's name.
_NumberedMembers = tuple[Ints, list[Ints]]


def gpus_of_hosts(wiring: Wiring, hosts: str) -> Ints:
    """Return the GPUs of a host list such as `node[01-16]`, in its order."""
    if wiring.site is None:
        raise InputError("`hosts` names those of a real fabric. Give one with --fabric, or use `ranks`.")
    number, names = {name: n for n, name in enumerate(wiring.site.hosts)}, expand_hosts(hosts)
    for name in names or [hosts]:
        if name not in number:
            raise unknown("host", name, wiring.site.hosts)
    numbers = np.array([number[name] for name in dict.fromkeys(names)])
    return wiring.hosts(wiring.site.host_gpus).gpus_of(numbers)


def matching_names(pattern: str, names: tuple[str, ...]) -> Ints:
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


@dataclass(frozen=True)
class Parts:
    """Some parts of one kind. Part i is `member[part == i]`: nodes if `of_nodes`, and else cables."""

    wiring: Wiring
    part: Ints
    member: Ints
    of_nodes: bool
    name: Callable[[int], str]  # of the part that holds this member
    compute_only: bool = False  # the parts are these GPUs' arithmetic, and not their links or HBM

    def __len__(self) -> int:
        return int(self.part.max(initial=-1)) + 1

    def only(self, keep: Bools) -> "Parts":
        """Return the parts for which `keep` is true."""
        kept = keep[self.part]
        part = (np.cumsum(keep) - 1)[self.part[kept]]
        return replace(self, part=part, member=self.member[kept])

    def names(self) -> list[str]:
        first_members = self.member[np.unique(self.part, return_index=True)[1]]
        return list(map(self.name, first_members.tolist()))

    @cached_property
    def links(self) -> Ints:
        """Every link that stops working with these parts."""
        bundles, links = self.wiring.bundles, self.wiring.links
        if self.compute_only:
            return self.member[:0]
        if not self.of_nodes:
            return np.union1d(self.member, links.reverse[self.member])
        chosen = np.zeros(self.wiring.node_count, np.bool_)
        chosen[self.member] = True
        stops = chosen[bundles.source] | chosen[bundles.target]
        if self.wiring.gpus_per_nic > 1:  # A shared NIC stops only when all its GPUs have.
            chosen[self.wiring.nic_holder(np.flatnonzero(~chosen[: len(self.wiring.gpus)]))] = False
            stops &= (bundles.tier != NIC) | chosen[bundles.source] | chosen[bundles.target]
        return np.flatnonzero(stops[links.bundle])

    @property
    def gpus(self) -> Ints:
        return self.member[self.member < len(self.wiring.gpus)] if self.of_nodes else self.member[:0]

    @cached_property
    def gpus_touched(self) -> Ints:
        """The GPUs that are among these parts, or at an end of one of their links."""
        bundles, bundle = self.wiring.bundles, self.wiring.links.bundle[self.links]
        ends = bundles.source[bundle]
        users = self.wiring.nic_users(ends[(bundles.tier[bundle] == NIC) & (ends < len(self.wiring.gpus))])[0]
        nodes = distinct(np.concatenate((self.gpus, users, ends, bundles.target[bundle])))[0]
        return nodes[nodes < len(self.wiring.gpus)]


def parts_called(noun: str, text: str) -> str:
    """Return the part names in `text` for a reader: with "server", `rack5/gpu0` becomes `server5/gpu0`.

    Both name the same part. Data keeps `rack5`, which programs rely on.
    """
    return re.sub(r"\brack(?=[0-9*\[])", noun, text)


def find_parts(wiring: Wiring, settings: Settings, text: str, seed: int = 0) -> Parts:
    """Return the parts named by `text`: a name or pattern, then perhaps `@` and a share or a count."""
    if not isinstance(text, str):
        raise InputError(f"{quoted(text)} is not the name of a part. Write it as text, such as 'rack0/gpu5'.")
    pattern, at, amount = text.strip().rpartition("@")
    if not at or text.strip() in wiring.given_names:
        return _matching(wiring, settings, text.strip())
    parts = _matching(wiring, settings, pattern.strip())
    whole = re.fullmatch(r"\s*\d{1,12}\s*", amount)
    count = int(amount) if whole else round(parse_share(amount) * len(parts))
    if count > len(parts) or (count == 0 and not whole and parse_share(amount) > 0):
        raise InputError(
            f"{quoted(text)} asks for {count:,} of {len(parts):,} parts. "
            f"Give a share or a count that comes to 1 to {len(parts):,} of them."
        )
    # Seeded by the pattern alone, so that a larger share holds all the parts of a smaller one.
    generator = np.random.default_rng([seed, zlib.crc32(pattern.strip().lower().encode())])
    return parts.only(generator.permutation(len(parts)) < count)


def _matching(wiring: Wiring, settings: Settings, pattern: str) -> Parts:
    plain = pattern.lower().replace("_", "-").replace("\\", "/")
    if plain in ("scale-up-links", "scale-out-links"):
        if not (cables := _cables(wiring, (wiring.bundles.tier == SCALE_UP) == (plain == "scale-up-links"))):
            raise InputError(f"this cluster has no {plain}.")
        return cables
    if plain.endswith(_COMPUTE) and pattern not in wiring.given_names:
        return _compute_of(_matching(wiring, settings, pattern[: -len(_COMPUTE)]), pattern)
    if wiring.given_names:
        return _matching_in_graph(wiring, pattern)
    if wiring.site and (found := _matching_in_site(wiring, wiring.site, pattern)) is not None:
        return found
    segments = [re.fullmatch(r"\s*([a-z-]*)\s*(.*?)\s*", segment, re.S) for segment in plain.split("/")]
    words = tuple("rack" if s[1] in ("server", "node") else s[1] for s in segments if s)
    kinds = _kinds(wiring, settings)
    if words not in kinds:
        if wiring.site:
            raise unknown("part", pattern, [*wiring.site.switches, *wiring.site.hosts])
        examples = ["/".join(f"{w}0" for w in kind) for kind in kinds] + _OTHER_NAMES
        raise unknown("part", pattern, [name.replace("rack", settings.domain_noun) for name in examples])
    members, numbers = kinds[words]()
    keep = np.ones(len(members), np.bool_)
    for segment, number in zip(filter(None, segments), numbers, strict=True):
        highest = int(number[keep].max())
        keep &= _matching_numbers(segment[2], int(number.max()))[number]
        if not keep.any():
            raise InputError(
                f"no part is named {quoted(pattern)}: {segment[1]} numbers run from 0 to {highest} there."
            )
    members, numbers = members[keep], [number[keep] for number in numbers]
    is_shared = "nic" in words and wiring.gpus_per_nic > 1
    if is_shared:  # A NIC is one part, however many of its GPUs the pattern names.
        members, first = np.unique(members, return_index=True)
        numbers = [number[first] for number in numbers]
    part = np.zeros(len(members), np.int64)
    for number in numbers:
        part = distinct_pairs(part, number)[2]

    of_nodes = words[-1] not in ("link", "nic", "port")
    if wiring.site and (not of_nodes or words[-1] in ("gpu", "leaf", "spine", "core")):
        return Parts(wiring, part, members, of_nodes, wiring.node_name if of_nodes else wiring.link_name)

    def name(member: int) -> str:
        i = np.searchsorted(members, member)
        named = [f"{word}{number[i]}" for word, number in zip(words, numbers, strict=True)]
        if is_shared:
            named[:2] = [wiring.nic_users_name(int(wiring.bundles.source[wiring.links.bundle[member]]))]
        return "/".join(named)

    return Parts(wiring, part, members, of_nodes, name)


def _compute_of(owners: Parts, pattern: str) -> Parts:
    """Return the arithmetic of the GPUs in some parts, as in `rack0/gpu3/compute` or `rack0/compute`."""
    gpus = owners.gpus
    if not len(gpus):
        raise InputError(
            f"no part is named {quoted(pattern)}: only a GPU has compute, as rack0/gpu3/compute."
        )
    parts = _each_node(owners.wiring, gpus)
    return replace(parts, name=lambda gpu: parts.name(gpu) + _COMPUTE, compute_only=True)


def _matching_numbers(pattern: str, highest: int) -> Bools:
    """Tell which numbers match `5`, `*`, `[0-15]`, `[0,2,4]` or a shell pattern."""
    if re.fullmatch(r"\[?\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*\]?", pattern):
        ranges = [[int(end) for end in item.split("-")] for item in pattern.strip("[]").split(",")]
        matches = np.zeros(highest + 1, np.bool_)
        for ends in ranges:
            matches[ends[0] : ends[-1] + 1] = True
        # A number that does not exist is a mistake, even beside some that do.
        return matches & all(ends[0] <= ends[-1] <= highest for ends in ranges)
    return np.array([fnmatchcase(str(number), pattern) for number in range(highest + 1)])


def _kinds(wiring: Wiring, settings: Settings) -> dict[tuple[str, ...], Callable[[], _NumberedMembers]]:
    """List the kinds of part by the words in their names. Members are found on demand: there are millions."""

    def nodes(role: Nodes, per_part: int = 1) -> _NumberedMembers:
        return role.first + np.arange(len(role)), [role.owners, role.numbers // per_part]

    def owners(word: str) -> _NumberedMembers:
        roles = [role for role in wiring.nodes if role.owner == word]
        return np.concatenate([nodes(r)[0] for r in roles]), [np.concatenate([r.owners for r in roles])]

    def links(role: Nodes, nic_words: int = 0) -> _NumberedMembers:
        """`nic_words` is 0 for names that end in `link3`, 1 for `nic0`, and 2 for `nic0/port1`."""
        source, tier = wiring.bundles.source, wiring.bundles.tier
        is_own = (source >= role.first) & (source < role.first + len(role))
        link = wiring.links_of(np.flatnonzero(is_own & ((tier == NIC) == bool(nic_words))))[0]
        link = link[wiring.links.port[link] >= 0]
        node = source[wiring.links.bundle[link]] - role.first
        if nic_words and wiring.gpus_per_nic > 1:  # A shared NIC has a name under each of its GPUs.
            node, place = wiring.nic_users(node)
            link = link[place]
        port = wiring.links.port[link]
        own = list(np.divmod(port, wiring.ports_per_nic))[:nic_words] if nic_words else [port]
        return link, [role.owners[node], role.numbers[node], *own]

    kinds: dict[tuple[str, ...], Callable[[], _NumberedMembers]] = {}
    first_links = wiring.shared(
        "nodes with named links", lambda: wiring.bundles.source[wiring.links.bundle[wiring.links.port == 0]]
    )
    has_scale_up = (wiring.link_tier[:1] == SCALE_UP).any()
    for role in wiring.nodes:
        kinds[role.owner,] = partial(owners, role.owner)
        kinds[role.owner, role.role] = partial(nodes, role)
        if role.first in first_links and (role.role != "gpu" or has_scale_up):
            kinds[role.owner, role.role, "link"] = partial(links, role)
    if settings.rack and settings.rack.gpus_per_tray:
        kinds["rack", "tray"] = partial(nodes, wiring.gpus, settings.rack.gpus_per_tray)
    if (switches := wiring.role("switch")) and settings.scale_up.switches_per_tray:
        kinds["rack", "switch-tray"] = partial(nodes, switches, settings.scale_up.switches_per_tray)
    if wiring.scale_out:
        kinds["rack", "gpu", "nic"] = partial(links, wiring.gpus, 1)
        kinds["rack", "gpu", "nic", "port"] = partial(links, wiring.gpus, 2)
    return kinds


def _cables(wiring: Wiring, bundles: Bools) -> Parts:
    """Return each cable of the chosen bundles as a part."""
    links = wiring.links_of(np.flatnonzero(bundles))[0]
    return _each_link(wiring, distinct(np.minimum(links, wiring.links.reverse[links]))[0])


def _each_link(wiring: Wiring, links: Ints) -> Parts:
    return Parts(wiring, np.arange(len(links)), links, False, wiring.link_name)


def _each_node(wiring: Wiring, nodes: Ints) -> Parts:
    return Parts(wiring, np.arange(len(nodes)), nodes, True, wiring.node_name)


def _matching_in_site(wiring: Wiring, site: SiteNames, pattern: str) -> Parts | None:
    """Return a real fabric's hosts, switches, `HOST/ADAPTER`, `HOST/gpu3/nic0`, `SWITCH/link3` or `A->B`."""
    bundles, first_switch = wiring.bundles, wiring.node_count - len(site.switches)
    hosts = wiring.hosts(site.host_gpus)

    def nodes(text: str) -> Ints:
        gpus = hosts.gpus_of(matching_names(text, site.hosts))
        return np.append(gpus, first_switch + matching_names(text, site.switches))

    if "->" in pattern:
        starts, ends = map(nodes, pattern.split("->", 1))
        joins = np.isin(bundles.source, starts) & np.isin(bundles.target, ends) & (bundles.tier >= NIC)
        if not (found := _cables(wiring, joins)):
            raise InputError(f"no cable runs {quoted(pattern)}. Name two hosts or switches that one joins.")
        return found
    head, _, rest = pattern.strip().partition("/")
    members = nodes(head)
    if not len(members):
        return None
    is_gpu = members < len(wiring.gpus)
    gpus = np.where(is_gpu, members, 0)
    if not rest:
        part = distinct(np.where(is_gpu, hosts.of_gpu[gpus], members))[1]
        return Parts(wiring, part, members, True, lambda node: wiring.node_name(node).partition("/")[0])
    if re.fullmatch(r"gpu[^/]*", rest, re.I):
        is_named = _matching_numbers(rest[3:], site.host_gpus - 1)[hosts.slot[gpus]]
        found = _each_node(wiring, members[is_gpu & is_named])
    else:
        links = wiring.links_of(np.flatnonzero(np.isin(bundles.source, members)))[0]
        links = links[wiring.links.port[links] >= 0]
        names = tuple(name.partition("/")[2] for name in wiring.link_names(links))
        found = _each_link(wiring, links[matching_names(rest, names)])
    if not found:
        raise InputError(
            f"no part is named {quoted(pattern)}. After a host comes gpu0 or an adapter; after a "
            "switch, link0."
        )
    return found


def _matching_in_graph(wiring: Wiring, pattern: str) -> Parts:
    """An imported graph's parts are its nodes, by their own names, and its cables, as `a->b`."""
    names = wiring.given_names

    def matching_nodes(text: str) -> Bools:
        exact = text in names
        found = np.array([name == text if exact else fnmatchcase(name, text) for name in names])
        if not found.any():
            raise unknown("node", text, names)
        return found

    if "->" not in pattern or pattern in names:
        return _each_node(wiring, np.flatnonzero(matching_nodes(pattern)))
    is_source, is_target = (matching_nodes(end.strip()) for end in pattern.split("->", 1))
    if not (found := _cables(wiring, is_source[wiring.bundles.source] & is_target[wiring.bundles.target])):
        raise InputError(f"no link runs {quoted(pattern)}. Name two nodes that an edge joins.")
    return found
