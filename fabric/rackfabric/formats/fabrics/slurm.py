"""Slurm's formats: topology.conf and topology.yaml (a tree or blocks) and `scontrol show topology`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError, at_line, located
from rackfabric.base.files.json_yaml import parse_yaml
from rackfabric.base.units import quoted, quoted_list
from rackfabric.formats.fabrics.site import Cable, Site, check_size
from rackfabric.formats.hostlist import expand_hosts

_KEY_VALUE = re.compile(r'(\w+)\s*=\s*"?([^\s"]*)')
_CONF_SIGNATURE = re.compile(r"(?im)^[^#\n]*\b(switchname|blockname)[ \t]*=")
_YAML_SIGNATURE = re.compile(r"(?m)^[ \t]*(-[ \t]+)?(tree|block|flat|cluster_default|torus3d|ring):")
_Entry = tuple[str, list[str], list[str]]  # A switch's or block's name, its hosts, and the switches below it.


def parse_slurm_conf(text: str, path: str | Path) -> Site | None:
    """Read topology.conf or the output of scontrol. Return None if the text is in another format."""
    if not _CONF_SIGNATURE.search(text[:65_536]):
        return None
    entries: dict[str, list[_Entry]] = {"switchname": [], "blockname": []}
    cables = 0
    for number, raw_line in enumerate(text.replace("\\\n", "").split("\n"), start=1):
        line = raw_line.partition("#")[0].strip()
        line = re.sub(r",\s+", ",", line)
        keys = {key.lower(): value for key, value in _KEY_VALUE.findall(line) if value != "(null)"}
        with located(at_line(path, number)):
            if line.lower().startswith("include "):
                raise InputError("other files are not included. Use the output of `scontrol show topology`.")
            if kind := next((key for key in entries if keys.get(key)), None):
                # scontrol repeats, at every level, all the nodes below.
                repeats_hosts = keys.get("switches") and "level" in keys
                hosts = [] if repeats_hosts else expand_hosts(keys.get("nodes", ""))
                below = expand_hosts(keys.get("switches", ""))
                entries[kind].append((keys[kind], hosts, below))
                cables += len(hosts) + len(below)
                check_size(0, cables)
            elif "aggregatedblock" in keys:
                continue  # It repeats the nodes of the blocks in it.
            elif keys.keys() & {"nodes", "switches"} or (
                line and "blocksizes" not in keys and any(entries.values())
            ):
                raise InputError(
                    f"{quoted(line)} names no switch and no block. Start it with SwitchName= or BlockName=."
                )
    with located(path):
        if all(entries.values()):
            raise InputError(
                "the file has both switches and blocks, and Slurm uses one or the other. Keep one."
            )
        return _site(path, entries["switchname"] or entries["blockname"], bool(entries["blockname"]))


def parse_slurm_yaml(text: str, path: str | Path) -> Site | None:
    """Read the default topology of topology.yaml, or else its first. Return None for another format."""
    if not _YAML_SIGNATURE.search(text[:65_536]):
        return None
    listed = parse_yaml(text, path)
    with located(path):
        topologies = _tables(listed, "topologies")
        defaults = (entry for entry in topologies if str(entry.get("cluster_default")).lower() == "true")
        chosen = next(defaults, topologies[0])
        name = quoted(chosen.get("topology", ""))
        count = len(topologies)
        notes = [f"Of the file's {count} topologies, {name} is used."] if count > 1 else []
        for kind, list_key, name_key in (("tree", "switches", "switch"), ("block", "blocks", "block")):
            if isinstance(chosen.get(kind), Mapping):
                tables = _tables(chosen[kind].get(list_key), list_key)
                return _site(path, [_yaml_entry(table, name_key) for table in tables], kind == "block", notes)
        raise InputError(f"the topology {name} is no tree and no block, so it does not tell the wiring.")


def _yaml_entry(table: Mapping[str, Any], name_key: str) -> _Entry:
    hosts, below = (expand_hosts(str(table.get(key, ""))) for key in ("nodes", "children"))
    return str(table.get(name_key, "")), hosts, below


def _tables(given: Any, what: str) -> list[Mapping[str, Any]]:
    if not (isinstance(given, list) and given and all(isinstance(item, Mapping) for item in given)):
        raise InputError(f"expected a list of {what}, as in Slurm's topology.yaml.")
    return given


def _site(path: str | Path, entries: list[_Entry], are_blocks: bool, notes: Iterable[str] = ()) -> Site:
    switches = tuple(name for name, _, _ in entries)
    if len(known := set(switches)) < len(switches) or "" in known:
        raise InputError("two switches or blocks have the same name, or one has none. Give each its own.")
    pairs = {tuple(sorted((child, name))) for name, _, below in entries for child in below if child != name}
    if absent := {name for pair in pairs for name in pair} - known:
        raise InputError(
            f"the switch {quoted(min(absent))} is listed, but has no line. Is this only an excerpt?"
        )
    adapters = tuple(Cable(host, name) for name, hosts, _ in entries for host in dict.fromkeys(hosts))
    if repeated := [
        host for host, leaves in Counter(cable.start for cable in adapters).items() if leaves > 1
    ]:
        above = "block" if are_blocks else "leaf"
        notes = [
            *notes,
            f"The file puts {quoted_list(repeated, 4)} under more than one {above}, "
            "so such a host's NICs are shared out among them. If that is a slip, list each host once.",
        ]
    return Site(
        str(path),
        switches,
        adapters,
        tuple(Cable(first, second) for first, second in sorted(pairs)),
        has_rates=False,
        blocks=tuple(tuple(hosts) for _, hosts, _ in entries if are_blocks and hosts),
        notes=tuple(notes),
    )
