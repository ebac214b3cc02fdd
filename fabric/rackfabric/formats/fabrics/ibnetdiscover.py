"""The output of `ibnetdiscover`, in its usual form and with `--ports`."""

import re
from collections import Counter
from pathlib import Path

from rackfabric.base.errors import InputError, at_line, located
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
_CABLE_END = r"(sw|ca)\s+[0-9]+\s+([0-9]{1,4})\s+(0x[0-9a-f]+)"
_PORTS_LINE = re.compile(
    rf"{_CABLE_END}\s+([0-9]{{1,2}})x\s+(\S+)\s+-\s+{_CABLE_END}\s+\(\s*'(.*?)' - '(.*)'\s*\)", re.I
)
# An adapter's factory description, which names no host.
_NO_HOST = re.compile(r"(mt[0-9]{4,5}|mellanox|nvidia|connectx.*|unknown)?", re.I)
# A managed switch calls itself "MF0;NAME:MODEL/U1". Unmanaged ones all have their model's name.
_MANAGED = re.compile(r"^\w+;(.*):[^:]*$")
_Port = tuple[str, int]  # A node's GUID, and the port's number.


def parse_ibnetdiscover(text: str, path: str | Path) -> Site | None:
    """Return the fabric, or None if the text is in another format."""
    first_lines = map(str.strip, text[:65_536].split("\n"))
    if not any(_HEADER.match(line) or _PORTS_LINE.match(line) for line in first_lines):
        return None
    nodes: dict[str, tuple[bool, str]] = {}  # By GUID: whether it is a switch, and its description.
    # Each cable's lanes and bytes per second. A cable is listed twice, once from each end.
    listed: dict[tuple[_Port, _Port], tuple[int, float]] = {}
    node = ""
    for number, raw_line in enumerate(text.split("\n"), start=1):
        line = raw_line.strip()[:1000]
        with located(at_line(path, number)):
            if header := _HEADER.match(line):
                node = header[2].lower()
                nodes[node] = header[1].lower() == "switch", header[3] or ""
            elif port := _PORT.match(line):
                speeds = re.findall(r"\s([0-9]{1,2})x([a-z?]\S*)", line.rpartition('"')[2], re.I)
                lanes, speed = speeds[-1] if speeds else ("", "")
                listed[(node, int(port[1])), (port[2].lower(), int(port[3]))] = _lanes_and_rate(lanes, speed)
            elif row := _PORTS_LINE.match(line):
                near, far = (row[3].lower(), int(row[2])), (row[8].lower(), int(row[7]))
                nodes[near[0]] = row[1].lower() == "sw", row[9]
                nodes[far[0]] = row[6].lower() == "sw", row[10]
                listed[near, far] = _lanes_and_rate(row[4], row[5])
            elif line.startswith("["):
                raise InputError(f"{quoted(line)} is no whole port's line. Was the file cut short?")
    with located(path):
        cables = {tuple(sorted(ends)): rate for ends, rate in listed.items()}
        if one_sided := sum(
            ends[::-1] not in listed or not {ends[0][0], ends[1][0]} <= nodes.keys() for ends in listed
        ):
            raise InputError(
                f"this is only an excerpt: one end is missing for {one_sided:,} of its {len(cables):,} "
                "links. Give the whole output of ibnetdiscover."
            )
        return _site(str(path), nodes, cables)


def _lanes_and_rate(lanes: str, speed: str) -> tuple[int, float]:
    if speed.upper() not in _LANE_GBPS or not int(lanes):
        raise InputError(
            f"the link has no known width and speed, such as 4xNDR. Speeds: {', '.join(_LANE_GBPS)}."
        )
    return int(lanes), int(lanes) * _LANE_GBPS[speed.upper()] * 1e9 / 8


def _site(
    origin: str, nodes: dict[str, tuple[bool, str]], cables: dict[tuple[_Port, ...], tuple[int, float]]
) -> Site:
    short = {node: _MANAGED.sub(r"\1", text) for node, (is_switch, text) in nodes.items() if is_switch}
    uses = Counter(short.values())
    names = {
        node: name.replace("/", "-") if name and uses[name] == 1 else node for node, name in short.items()
    }
    adapters, trunks, unnamed = [], [], []
    notes: tuple[str, ...] = ()
    described = Counter(description for _, description in nodes.values())
    for ends, (lanes, rate) in cables.items():
        (start, port), (switch, _) = sorted(ends, key=lambda end: end[0] in names)
        description = nodes[start][1]
        host, _, adapter = description.strip().partition(" ")
        if switch not in names or start == switch:
            notes = ("A cable that joins two adapters, or a switch to itself, is left out.",)
        elif start in names:
            trunks.append(Cable(names[start], names[switch], rate, lanes=lanes))
        elif "aggregation node" in description.lower():
            continue  # SHARP's aggregation node is inside the switch.
        elif _NO_HOST.fullmatch(host) or (host == "localhost" and described[description] > 1):
            unnamed.append(Cable(start, names[switch], rate, lanes=lanes))
        else:
            label = (adapter.strip() or start) + (f":{port}" if port > 1 else "")
            adapters.append(Cable(host, names[switch], rate, adapter=label, lanes=lanes))
    switches = tuple(names.values())
    return Site(origin, switches, tuple(adapters), tuple(trunks), unnamed=tuple(unnamed), notes=notes)
