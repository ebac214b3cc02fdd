"""The topology text of SimAI and of HPCC: counts, the switches' numbers, and then a line for each link."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError
from rackfabric.base.files.where import located
from rackfabric.base.units import parse_number, parse_rate, parse_time, quoted
from rackfabric.formats.fabrics.site import Cable, Site, check_size

_HEAD = re.compile(r"\s*((?:[0-9]{1,9}[ \t]+){2}[0-9]{1,9}|(?:[0-9]{1,9}[ \t]+){5}[a-z]\S*)[ \t]*\n", re.I)


def is_simai(text: str) -> bool:
    return bool(_HEAD.match(_without_comments(text[:4096])))


def _without_comments(text: str) -> str:
    return re.sub(r"#.*", "", text)


def parse_simai(text: str, path: str | Path) -> Site:
    head = _HEAD.match(text := _without_comments(text))
    assert head
    counts, words = [int(word) for word in head[1].split()[:5]], text[head.end() :].split()
    nodes, gpus, inner, outer, links = counts if len(counts) == 5 else (counts[0], 1, 0, *counts[1:])
    switches = inner + outer
    with located(path):
        check_size(outer, links)
        if len(words) < switches + 5 * links:
            raise InputError(
                f"the file ends before its {switches:,} switches and {links:,} links. Was it cut short?"
            )
        in_servers, between = set(words[:inner]), dict.fromkeys(words[inner:switches])
        adapters, trunks, scale_up, lossy = [], [], [], False
        for first in range(switches, switches + 5 * links, 5):
            start, end = sorted(words[first : first + 2], key=lambda n: n in between or n in in_servers)
            with located(f"link {(first - switches) // 5 + 1:,}"):
                if (
                    not all(re.fullmatch("[0-9]{1,9}", n) and int(n) < nodes for n in (start, end))
                    or start == end
                ):
                    raise InputError(f"{quoted(start)} and {quoted(end)} are not two of the {nodes:,} nodes.")
                rate, latency_s = parse_rate(words[first + 2]), parse_time(words[first + 3])
                lossy |= parse_number(words[first + 4]) > 0
                if end in in_servers and start not in between and start not in in_servers:
                    scale_up.append((start, end, rate, latency_s))
                elif end not in between or start in in_servers:
                    raise InputError("it joins no host to a switch, and no two switches between servers.")
                elif start in between:
                    trunks.append(Cable(start, end, rate, latency_s))
                else:
                    adapters.append((int(start), end, rate, latency_s))
        notes = ["The links' error rates are not used."] * lossy
        if extra := len(words) - switches - 5 * links:
            notes.append(f"{extra:,} words follow the last link that the file counts, and are not used.")
        place = {gpu: n for n, gpu in enumerate(sorted({gpu for gpu, *_ in adapters}))}
        cables = [
            Cable(f"server{place[gpu] // gpus}" if gpus > 1 else str(gpu), end, rate, latency_s, f"{gpu}.{n}")
            for n, (gpu, end, rate, latency_s) in enumerate(adapters if gpus else ())
        ]
        servers = _servers(gpus, len(place), scale_up)
        return Site(
            str(path), tuple(between), tuple(cables), tuple(trunks), servers=servers, notes=tuple(notes)
        )


def _servers(gpus: int, all_gpus: int, links: list[tuple[str, str, float, float]]) -> dict[str, Any]:
    if gpus <= 1:
        return {"rack.gpus": 1}
    each, members = (
        Counter(gpu for gpu, *_ in links),
        Counter(switch for _, switch in {link[:2] for link in links}),
    )
    kinds = len({link[2:] for link in links}), len(set(each.values()))
    if kinds != (1, 1) or len(each) != all_gpus or set(members.values()) != {gpus}:
        raise InputError(f"each server must have {gpus} GPUs, all with the same links to its own switches.")
    switches = len(members) * gpus // all_gpus
    return {
        "rack.gpus": gpus,
        "scale_up.switches": switches,
        "scale_up.links_per_switch": len(links) // all_gpus // switches,
        "scale_up.link_rate": f"{links[0][2]!r} B/s",
        "scale_up.latency": f"{2 * links[0][3]!r} s",
    }
