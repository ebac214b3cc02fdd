"""A plain CSV of cables, as an Ethernet fabric's records have them, and as `plan` and `describe` write."""

import re
from pathlib import Path

from rackfabric.base.errors import InputError, located
from rackfabric.base.files.table import CsvTable, find_header, parse_table
from rackfabric.base.units import parse_number, parse_rate, quoted
from rackfabric.formats.fabrics.site import Cable, Site, check_size

_COLUMNS = {
    "from": ("source", "src", "a", "a_device", "device_a", "local", "local_device", "host", "device"),
    "to": ("target", "dst", "destination", "b", "b_device", "device_b", "remote", "remote_device", "switch"),
    "from_port": ("source_port", "src_port", "a_port", "port_a", "local_port", "host_port", "nic", "adapter"),
    "to_port": ("target_port", "dst_port", "b_port", "port_b", "remote_port", "switch_port"),
    "rate": ("speed", "gbit_per_s", "gbps", "rate_gbps", "speed_gbps", "rate_gb_s", "speed_gb_s"),
    # The rest of `plan`'s columns are known, so that they get no note.
    **dict.fromkeys(("tier", "length_m", "kind", "name"), ()),
}
_SWITCH_NAME = re.compile(r"leaf|spine|core|border|switch|(?<![a-z])(?:tor|sw|agg)(?![a-z])", re.IGNORECASE)
_GIGABITS = re.compile(r"([0-9]+(?:[.,][0-9]+)?(?:E\+?[0-9]{1,2})?) ?(?:G|GE|GbE)?", re.IGNORECASE)
_MOST_GBPS = 6400
_GPU = re.compile(r"(.+)/(gpu[0-9]{1,4})")
PLANNED_RACK = re.compile(r"rack[0-9]+")
_End = tuple[str, str]  # A device, and its port.


def parse_cables(text: str, path: str | Path) -> Site | None:
    """Return the fabric, or None if no header names both ends of a cable."""
    header = find_header(text, path, _COLUMNS)
    if header is None or not {"from", "to"} <= header.positions.keys() or len(header.cells) > 40:
        return None
    if header.separator == " " and len(header.positions) < len(header.cells):  # Prose has such words too.
        return None
    table = parse_table(text, path, header, _COLUMNS, _COLUMNS.keys() - {"from", "to"})
    check_size(0, len(table))
    starts, ends = (
        list(zip(table.text(end), table.text(f"{end}_port"), strict=True)) for end in ("from", "to")
    )
    switches = _switches(table)
    rates = table.parsed("rate", _rate).tolist() if "rate" in table else [0.0] * len(table)
    adapters, trunks, far_end = [], [], dict[_End, _End]()
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if (
            not (start[0] and end[0])
            or start[0] == end[0]
            or not (start[0] in switches or end[0] in switches)
        ):
            raise InputError(f"{table.where(row)}: a cable must join a host or a switch to another switch.")
        if (start[1] and far_end.get(start) == end) or (end[1] and far_end.get(end) == start):
            continue  # Both ends list it, as LLDP does.
        for near, far in ((start, end), (end, start)):
            if near[1] and far_end.setdefault(near, far) != far:
                raise InputError(f"{table.where(row)}: {quoted('/'.join(near))} has two cables. Keep one.")
        (device, port), (switch, _) = (start, end) if end[0] in switches else (end, start)
        if device in switches:
            trunks.append(Cable(_plain(device), _plain(switch), rates[row]))
        else:
            host, adapter = _host_and_adapter(device, port)
            adapters.append(Cable(host, _plain(switch), rates[row], adapter=adapter))
    with located(path):
        names = tuple(dict.fromkeys(map(_plain, switches)))
        return Site(str(path), names, tuple(adapters), tuple(trunks), takes_presets_rate="rate" not in table)


def _switches(table: CsvTable) -> dict[str, None]:
    """Tell the switches by their names. If that leaves a cable without one, every `to` is a switch too."""
    pairs = list(zip(table.text("from"), table.text("to"), strict=True))
    names = dict.fromkeys(name for pair in pairs for name in pair)
    named = {name: None for name in names if _SWITCH_NAME.search(name)}
    if len(named) < len(names) and all(first in named or second in named for first, second in pairs):
        return named
    targets = {second for _, second in pairs}
    if len(named) == len(names):  # The hosts are named after their switches.
        named = {}
    switches = {name: None for name in names if name in named or name in targets}
    if len(switches) == len(names):
        raise InputError(
            f"{table.grid.path}: hosts cannot be told from switches. Put each host under `from`."
        )
    return switches


def _rate(cell: str) -> float:
    """Return a cable's bytes a second. A bare number is in Gb/s."""
    bare = _GIGABITS.fullmatch(cell)
    rate = parse_number(bare[1].replace(",", ".")) * 1e9 / 8 if bare else parse_rate(cell)
    if not 0 < rate <= _MOST_GBPS * 1e9 / 8:
        raise InputError(f"{quoted(cell)} is no cable's rate. Write it as 400 or 400 Gb/s.")
    return rate


def _plain(switch: str) -> str:
    """A slash in a part's name leads to a port, so `plane0/leaf3` becomes `plane0-leaf3`."""
    return switch.replace("/", "-")


def _host_and_adapter(device: str, port: str) -> tuple[str, str]:
    """`plan` names a GPU, such as `rack0/gpu5`, and its `nic0`."""
    if not (gpu := _GPU.fullmatch(device)):
        return device, port
    return gpu[1], port if port and not port.startswith("nic") else f"{gpu[2]}/{port or 'nic0'}"
