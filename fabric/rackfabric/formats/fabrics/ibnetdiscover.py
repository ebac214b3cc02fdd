"""The output of `ibnetdiscover`, in its usual form and with `--ports`."""

import re
from collections import Counter
from pathlib import Path

from rackfabric.base.errors import InputError
from rackfabric.base.files.where import at_line, located
from rackfabric.base.units import quoted
from rackfabric.formats.fabrics.site import Cable, Site

# The usable Gb/s of one lane.
_LANE_GBPS = {
    "SDR": 2,
    "DDR": 4,
    "QDR": 8,
    "FDR10": 10,
    "FDR": 13.64,
    "EDR": 25,
    "HDR": 50,
    "NDR": 100,
    "XDR": 200,
}
_HEADER = re.compile(r'(switch|ca|rt)\s+[0-9]+\s+"([^"]*)"(?:\s*#\s*"(.*)")?', re.I)
_PORT = re.compile(r'\[([0-9]{1,4})\][^"]*"([^"]*)"\[([0-9]{1,4})\].*?(?:([0-9]{1,2})x(\S+))?', re.I)
_END = r"(sw|ca)\s+[0-9]+\s+([0-9]{1,4})\s+(0x[0-9a-f]+)"
_PORTS_LINE = re.compile(rf"{_END}\s+([0-9]{{1,2}})x\s+(\S+)\s+-\s+{_END}\s+\(\s*'(.*?)' - '(.*)'\s*\)", re.I)
_NO_HOST = re.compile(r"(mt[0-9]{4,5}|mellanox|nvidia|connectx.*|unknown)?", re.I)
_Port = tuple[str, int]


def is_ibnetdiscover(text: str) -> bool:
    return any(
        _HEADER.match(line.strip()) or _PORTS_LINE.match(line.strip()) for line in text[:65_536].split("\n")
    )


def parse_ibnetdiscover(text: str, path: str | Path) -> Site:
    nodes: dict[str, tuple[bool, str]] = {}  # whether it is a switch, and its description
    listed: dict[tuple[_Port, _Port], tuple[int, float]] = {}  # from each end: lanes, and bytes a second
    node = ""
    for number, whole in enumerate(text.split("\n"), start=1):
        line = whole.strip()[:1000]
        with located(at_line(path, number)):
            if header := _HEADER.match(line):
                node = header[2].lower()
                nodes[node] = header[1].lower() == "switch", header[3] or ""
            elif port := _PORT.match(line):
                speed = re.findall(r"\s([0-9]{1,2})x([a-z?]\S*)", line.rpartition('"')[2], re.I)
                listed[(node, int(port[1])), (port[2].lower(), int(port[3]))] = _rate(
                    *(speed or [("", "")])[-1]
                )
            elif both := _PORTS_LINE.match(line):
                own, peer = (both[3].lower(), int(both[2])), (both[8].lower(), int(both[7]))
                nodes |= {
                    own[0]: (both[1].lower() == "sw", both[9]),
                    peer[0]: (both[6].lower() == "sw", both[10]),
                }
                listed[own, peer] = _rate(both[4], both[5])
            elif line.startswith("["):
                raise InputError(f"{quoted(line)} is no whole port's line. Was the file cut short?")
    with located(path):
        cables = {tuple(sorted(ends)): rate for ends, rate in listed.items()}
        if lone := sum(
            ends[::-1] not in listed or not {ends[0][0], ends[1][0]} <= nodes.keys() for ends in listed
        ):
            raise InputError(
                f"this is only an excerpt: one end is missing for {lone:,} of its {len(cables):,} links. "
                "Give the whole output of ibnetdiscover."
            )
        return _site(str(path), nodes, cables)


def _rate(lanes: str, speed: str) -> tuple[int, float]:
    if speed.upper() not in _LANE_GBPS or not int(lanes):
        raise InputError(
            f"the link has no known width and speed, such as 4xNDR. Speeds: {', '.join(_LANE_GBPS)}."
        )
    return int(lanes), int(lanes) * _LANE_GBPS[speed.upper()] * 1e9 / 8


def _site(
    origin: str, nodes: dict[str, tuple[bool, str]], cables: dict[tuple[_Port, ...], tuple[int, float]]
) -> Site:
    # A managed switch calls itself "MF0;NAME:MODEL/U1". Others share their model's name.
    short = {
        node: re.sub(r"^\w+;(.*):[^:]*$", r"\1", text)
        for node, (is_switch, text) in nodes.items()
        if is_switch
    }
    uses = Counter(short.values())
    names = {
        node: name.replace("/", "-") if name and uses[name] == 1 else node for node, name in short.items()
    }
    adapters, trunks, unnamed, notes = [], [], [], []
    described = Counter(description for _, description in nodes.values())
    for ends, (lanes, rate) in cables.items():
        (start, port), (switch, _) = sorted(ends, key=lambda end: end[0] in names)
        description = nodes[start][1]
        host, _, adapter = description.strip().partition(" ")
        if switch not in names or start == switch:
            notes.append("A cable that joins two adapters, or a switch to itself, is left out.")
        elif start in names:
            trunks.append(Cable(names[start], names[switch], rate, lanes=lanes))
        elif "aggregation node" in description.lower():
            continue  # It is inside the switch.
        elif _NO_HOST.fullmatch(host) or (host == "localhost" and described[description] > 1):
            unnamed.append(Cable(start, names[switch], rate, lanes=lanes))
        else:
            label = (adapter.strip() or start) + f":{port}" * (port > 1)
            adapters.append(Cable(host, names[switch], rate, adapter=label, lanes=lanes))
    found = tuple(names.values()), tuple(adapters), tuple(trunks)
    return Site(origin, *found, unnamed=tuple(unnamed), notes=tuple(dict.fromkeys(notes)))
