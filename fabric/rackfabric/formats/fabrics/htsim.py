"""htsim's .topo files: a regular fat tree of two or three tiers."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import NamedTuple

from rackfabric.base.errors import InputError, NoAnswerError, at_line, located
from rackfabric.base.units import parse_number, quoted, quoted_list
from rackfabric.formats.fabrics.site import Cable, Site, check_size

# htsim aborts beyond these.
MOST_HOSTS_ON_A_LEAF, MOST_PORTS_WITH_CORE_LINKS = 96, 64

_SIGNATURE = re.compile(r"(?im)^[ \t]*podsize\b")
_LATENCY_KEYS = ("downlink_latency_ns", "switch_latency_ns")
_KNOWN_KEYS = {"downlink_speed_gbps", "radix_down", "radix_up", "bundle", "oversubscribed", *_LATENCY_KEYS}


class Tier(NamedTuple):
    """A tier's switches, with their ports `down` and `up`, and the cables below them.

    `bundle` parallel cables join each pair of switches that is connected.
    """

    down: int
    up: int
    bundle: int
    rate_bytes_per_s: float
    latency_s: float


def parse_topo(text: str, path: str | Path) -> Site | None:
    """Return the fat tree, or None if the text is in another format."""
    if not _SIGNATURE.search(text[:4096]):
        return None
    blocks: list[dict[str, float]] = [{}]  # The keys at the top, and then those of each tier.
    for number, line in enumerate(text.lower().split("\n"), start=1):
        words = line.partition("#")[0].split()
        with located(at_line(path, number)):
            if len(words) not in (0, 2):
                raise InputError(f"{quoted(line.strip())} is not a key and a number.")
            if words[:1] == ["tier"]:
                blocks.append({})
            elif words:
                blocks[-1][words[0]] = parse_number(words[1])
    with located(path):
        hosts, count, hosts_per_pod = (_whole_number(blocks[0], key) for key in ("nodes", "tiers", "podsize"))
        if count != len(blocks) - 1 or count not in (2, 3):
            raise InputError(
                f"Tiers is {count}, and {len(blocks) - 1} are described. htsim has two or three."
            )
        tiers = [
            _tier(block, below, is_top=block is blocks[-1]) for below, block in pairwise([{}, *blocks[1:]])
        ]
        unused = sorted({key for block in blocks[1:] for key in block} - _KNOWN_KEYS)
        notes = (f"These keys are not used: {quoted_list(unused)}.",) if unused else ()
        adapters, trunks = map(tuple, _cables(hosts, hosts_per_pod, tiers))
        switches = tuple(dict.fromkeys(cable.switch for cable in adapters + trunks))
        return Site(str(path), switches, adapters, trunks, servers={"rack.gpus": 1}, notes=notes)


def _whole_number(block: dict[str, float], key: str) -> int:
    if not 1 <= (value := block.get(key, 0)) <= 1e9 or value % 1:
        raise InputError(f"{key} is missing, or is not a whole number of 1 or more.")
    return int(value)


def _tier(block: dict[str, float], below: dict[str, float], is_top: bool) -> Tier:
    if any(block.get(key, 0) < 0 for key in _LATENCY_KEYS):
        raise InputError("a latency is negative.")
    # A path enters a switch by one cable and leaves by another, so each cable bears half of its latency.
    switches_ns = block.get("switch_latency_ns", 0) + below.get("switch_latency_ns", 0)
    latency_ns = block.get("downlink_latency_ns", 0) + switches_ns / 2
    return Tier(
        up=0 if is_top else _whole_number(block, "radix_up"),
        bundle=_whole_number({"bundle": 1} | block, "bundle"),
        down=_whole_number(block, "radix_down"),
        rate_bytes_per_s=_whole_number(block, "downlink_speed_gbps") * 1e9 / 8,
        latency_s=latency_ns * 1e-9,
    )


def _cables(hosts: int, hosts_per_pod: int, tiers: Sequence[Tier]) -> tuple[list[Cable], list[Cable]]:
    """Return the cables from hosts, and the cables between switches."""
    leaf, spine, core = tiers[0], tiers[1], tiers[2] if len(tiers) == 3 else None
    leaves, pods, spines = hosts_per_pod // leaf.down, hosts // hosts_per_pod, leaf.up // spine.bundle
    cores = spine.up // core.bundle if core else 0
    has_remainder = hosts_per_pod % leaf.down or hosts % hosts_per_pod or leaf.up % spine.bundle
    core_fits = spine.up % core.bundle == 0 and core.down == pods * core.bundle if core else pods == 1
    if has_remainder or spine.down != leaves * spine.bundle or not core_fits:
        raise InputError(
            "the nodes, radices and bundles do not make a whole fat tree. Check that they multiply out."
        )
    switches = pods * (leaves + spines) + spines * cores
    check_size(switches, hosts * leaf.bundle + pods * (leaves * leaf.up + spines * spine.up))

    def cable(start: str, switch: str, tier: Tier) -> Cable:
        return Cable(start, switch, tier.rate_bytes_per_s, tier.latency_s)

    adapters = [cable(str(host), f"leaf{host // leaf.down}", leaf) for host in range(hosts)]
    trunks = [
        cable(f"leaf{n}", f"spine{n // leaves * spines + k // spine.bundle}", spine)
        for n in range(pods * leaves)
        for k in range(leaf.up)
    ]
    if core:
        trunks += [
            cable(f"spine{n}", f"core{n % spines * cores + k // core.bundle}", core)
            for n in range(pods * spines)
            for k in range(spine.up)
        ]
    return adapters, trunks


def no_htsim_form(why: str) -> NoAnswerError:
    """Return the error for a fabric that a .topo file cannot describe."""
    return NoAnswerError(f"htsim has no form for this fabric: {why}. It takes a healthy leaf-spine fabric.")


def fat_tree_text(tiers: Sequence[Tier]) -> str:
    """Return a .topo file. Each tier's downlinks must be a multiple of its uplinks."""
    lines = [f"Nodes {hosts_under(tiers)}", f"Tiers {len(tiers)}", f"Podsize {hosts_under(tiers[:2])}"]
    for number, tier in enumerate(tiers):
        lines += ["", f"Tier {number}", f"Downlink_speed_Gbps {round(tier.rate_bytes_per_s * 8 / 1e9)}"]
        lines.append(f"Radix_Down {tier.down}")
        if tier.up:
            lines.append(f"Radix_Up {tier.up}")
        lines += [f"Downlink_Latency_ns {round(tier.latency_s * 1e9)}", "Switch_Latency_ns 0"]
        if 0 < tier.up < tier.down:
            lines.append(f"Oversubscribed {tier.down // tier.up}")
        if tier.bundle > 1:
            lines.append(f"Bundle {tier.bundle}")
    return "\n".join([*lines, ""])


def hosts_under(tiers: Sequence[Tier]) -> int:
    """Return the hosts below one switch of the highest of these tiers."""
    return prod(tier.down // tier.bundle for tier in tiers)
