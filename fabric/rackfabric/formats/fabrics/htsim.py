"""htsim's .topo files: a regular fat tree of two or three tiers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rackfabric.base.errors import InputError
from rackfabric.base.files.where import at_line, located
from rackfabric.base.units import parse_number, quoted
from rackfabric.formats.fabrics.site import Cable, Site, check_size

_USED = {
    "downlink_speed_gbps",
    "radix_down",
    "radix_up",
    "downlink_latency_ns",
    "switch_latency_ns",
    "bundle",
}


class Tier(NamedTuple):
    """A tier's switches, and the cables below them. `bundle` cables join the same two switches."""

    down: int
    up: int
    bundle: int
    rate_bytes_per_s: float
    latency_s: float


def is_topo(text: str) -> bool:
    return bool(re.search(r"(?im)^[ \t]*podsize\b", text[:4096]))


def parse_topo(text: str, path: str | Path) -> Site:
    blocks: list[dict[str, float]] = [{}]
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
        hosts, count, pod = (_whole(blocks[0], key) for key in ("nodes", "tiers", "podsize"))
        if count != len(blocks) - 1 or count not in (2, 3):
            raise InputError(
                f"Tiers is {count}, and {len(blocks) - 1} are described. htsim has two or three."
            )
        tiers = [_tier(block, is_top=block is blocks[-1]) for block in blocks[1:]]
        unused = sorted({key for block in blocks[1:] for key in block} - _USED - {"oversubscribed"})
        notes = (f"These keys are not used: {', '.join(map(quoted, unused[:8]))}.",) * bool(unused)
        switches, adapters, trunks = _cables(hosts, pod, tiers)
        return Site(str(path), switches, adapters, trunks, servers={"rack.gpus": 1}, notes=notes)


def _whole(block: dict[str, float], key: str) -> int:
    if not 1 <= (value := block.get(key, 0)) <= 1e9 or value % 1:
        raise InputError(f"{key} is missing, or is not a whole number of 1 or more.")
    return int(value)


def _tier(block: dict[str, float], is_top: bool) -> Tier:
    latency_ns = block.get("downlink_latency_ns", 0) + block.get("switch_latency_ns", 0)
    if latency_ns < 0:
        raise InputError("a latency is negative.")
    up, bundle = 0 if is_top else _whole(block, "radix_up"), _whole({"bundle": 1} | block, "bundle")
    return Tier(
        _whole(block, "radix_down"),
        up,
        bundle,
        _whole(block, "downlink_speed_gbps") * 1e9 / 8,
        latency_ns * 1e-9,
    )


def _cables(
    hosts: int, pod: int, tiers: Sequence[Tier]
) -> tuple[tuple[str, ...], tuple[Cable, ...], tuple[Cable, ...]]:
    leaf, spine, core = (*tiers, None)[:3]
    assert leaf and spine
    leaves, pods, spines = pod // leaf.down, hosts // pod, leaf.up // spine.bundle
    cores = spine.up // core.bundle if core else 0
    divides = (
        not (pod % leaf.down or hosts % pod or leaf.up % spine.bundle) and spine.down == leaves * spine.bundle
    )
    if not divides or not (
        spine.up % core.bundle == 0 and core.down == pods * core.bundle if core else pods == 1
    ):
        raise InputError(
            "the nodes, radices and bundles do not make a whole fat tree. Check that they multiply out."
        )
    check_size(
        pods * (leaves + spines) + spines * cores,
        hosts * leaf.bundle + pods * (leaves * leaf.up + spines * spine.up),
    )
    adapters = [Cable(str(host), f"leaf{host // leaf.down}", *leaf[3:]) for host in range(hosts)]
    trunks = [
        Cable(f"leaf{n}", f"spine{n // leaves * spines + k // spine.bundle}", *spine[3:])
        for n in range(pods * leaves)
        for k in range(leaf.up)
    ]
    if core:
        trunks += [
            Cable(f"spine{n}", f"core{n % spines * cores + k // core.bundle}", *core[3:])
            for n in range(pods * spines)
            for k in range(spine.up)
        ]
    return tuple(dict.fromkeys(cable.switch for cable in adapters + trunks)), tuple(adapters), tuple(trunks)


def topo_text(hosts: int, pod: int, tiers: Sequence[Tier]) -> str:
    lines = [f"Nodes {hosts}", f"Tiers {len(tiers)}", f"Podsize {pod}"]
    for number, tier in enumerate(tiers):
        lines += ["", f"Tier {number}", f"Downlink_speed_Gbps {round(tier.rate_bytes_per_s * 8 / 1e9)}"]
        lines += [f"Radix_Down {tier.down}", *[f"Radix_Up {tier.up}"] * bool(tier.up)]
        lines += [f"Downlink_Latency_ns {round(tier.latency_s * 1e9)}", "Switch_Latency_ns 0"]
        lines += [f"Oversubscribed {tier.down // tier.up}"] if 0 < tier.up < tier.down else []
        lines += [f"Bundle {tier.bundle}"] * (tier.bundle > 1)
    return "\n".join([*lines, ""])
