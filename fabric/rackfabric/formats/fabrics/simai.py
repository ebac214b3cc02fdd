"""The topology text of SimAI and of HPCC: counts, the switches' numbers, and then a line for each link."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError, located
from rackfabric.base.units import parse_number, parse_rate, parse_time, quoted
from rackfabric.formats.fabrics.site import Cable, Site, check_size

# HPCC's three counts, or SimAI's five and the GPU's name.
_HEADER = re.compile(r"\s*((?:[0-9]{1,9}[ \t]+){2}[0-9]{1,9}|(?:[0-9]{1,9}[ \t]+){5}[a-z]\S*)[ \t]*\n", re.I)
_COMMENT = re.compile("#.*")
_WORDS_PER_LINK = 5


def parse_simai(text: str, path: str | Path) -> Site | None:
    """Return the network, or None if the text is in another format."""
    text = _COMMENT.sub("", text)
    if not (header := _HEADER.match(text)):
        return None
    counts, words = [int(word) for word in header[1].split()[:5]], text[header.end() :].split()
    if len(counts) == 3:  # HPCC has one GPU to a host, and so no scale-up switches.
        counts[1:1] = [1, 0]
    nodes, gpus_per_server, scale_up_count, scale_out_count, links = counts
    switches = scale_up_count + scale_out_count
    with located(path):
        check_size(scale_out_count, links)
        if len(words) < switches + _WORDS_PER_LINK * links:
            raise InputError(
                f"the file ends before its {switches:,} switches and {links:,} links. Was it cut short?"
            )
        scale_up, scale_out = set(words[:scale_up_count]), dict.fromkeys(words[scale_up_count:switches])
        nic_links, trunks, scale_up_links, has_error_rates = [], [], [], False
        scale_up_rate = ""
        for link in range(links):
            first = switches + _WORDS_PER_LINK * link
            *ends, rate, latency, error_rate = words[first : first + _WORDS_PER_LINK]
            start, end = sorted(ends, key=lambda node: node in scale_out or node in scale_up)  # A GPU first.
            with located(f"link {link + 1:,}"):
                are_nodes = all(re.fullmatch("[0-9]{1,9}", node) and int(node) < nodes for node in ends)
                if not are_nodes or start == end:
                    raise InputError(f"{quoted(start)} and {quoted(end)} are not two of the {nodes:,} nodes.")
                cable = Cable(start, end, parse_rate(rate), parse_time(latency))
                has_error_rates |= parse_number(error_rate) > 0
                if end in scale_up and start not in scale_out and start not in scale_up:
                    scale_up_links.append(cable)
                    scale_up_rate = rate
                elif end not in scale_out or start in scale_up:
                    raise InputError("it joins no host to a switch, and no two switches between servers.")
                elif start in scale_out:
                    trunks.append(cable)
                else:
                    nic_links.append(cable)
        notes = ["The links' error rates are not used."] if has_error_rates else []
        if extra := len(words) - switches - _WORDS_PER_LINK * links:
            notes.append(f"{extra:,} words follow the last link that the file counts, and are not used.")
        rank_of = {gpu: rank for rank, gpu in enumerate(sorted({int(cable.start) for cable in nic_links}))}
        adapters = []
        for number, cable in enumerate(nic_links if gpus_per_server else ()):
            gpu = int(cable.start)
            host = f"server{rank_of[gpu] // gpus_per_server}" if gpus_per_server > 1 else str(gpu)
            adapters.append(cable._replace(start=host, adapter=f"{gpu}.{number}"))
        servers = _server_settings(gpus_per_server, len(rank_of), scale_up_links, scale_up_rate)
        return Site(
            str(path), tuple(scale_out), tuple(adapters), tuple(trunks), servers=servers, notes=tuple(notes)
        )


def _server_settings(gpus: int, all_gpus: int, links: list[Cable], written_rate: str) -> dict[str, Any]:
    """Return the settings of a server of `gpus` with these scale-up links, as a topology file writes them."""
    if gpus <= 1:
        return {"rack.gpus": 1}
    links_of_gpu = Counter(link.start for link in links)
    gpus_of_switch = Counter(switch for _, switch in {(link.start, link.switch) for link in links})
    figures = {(link.rate_bytes_per_s, link.latency_s) for link in links}
    are_alike = len(figures) == len(set(links_of_gpu.values())) == 1
    if not are_alike or len(links_of_gpu) != all_gpus or set(gpus_of_switch.values()) != {gpus}:
        raise InputError(f"each server must have {gpus} GPUs, all with the same links to its own switches.")
    switches = len(gpus_of_switch) * gpus // all_gpus
    return {
        "rack.gpus": gpus,
        "scale_up.switches": switches,
        "scale_up.links_per_switch": len(links) // all_gpus // switches,
        "scale_up.link_rate": written_rate,
        "scale_up.latency": f"{2 * links[0].latency_s!r} s",  # From GPU to GPU, over two links.
    }
