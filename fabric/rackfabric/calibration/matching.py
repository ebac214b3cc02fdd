"""Match each log to a set-up: the preset it was measured on, and how many scale-up domains it spans."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.calibration.table import Setup
from rackfabric.formats.logs import Sweep, read_log
from rackfabric.topology.presets import Topology
from rackfabric.topology.settings import Rack

Logs = str | Path | Iterable[str | Path]

_DEFAULT = "helios"  # the preset for a log whose GPU is unknown
_PRESET_OF_GPU = {
    "MI455X": "helios",
    "MI355X": "mi355x",
    "MI325X": "mi325x",
    "MI300X": "mi300x",
    "GB300": "gb300-nvl72",
    "GB200": "gb200-nvl72",
    "GH200": "gh200",
    "B300": "b300",
    "B200": "b200",
    "L40S": "l40s",
    "RTX PRO 6000": "rtx-pro-6000",
    "H200": "h200",
    "H100": "h100",
    "H800": "h800",
    "A100": "a100",
}
# Words in the names of cards that have no NVSwitch, and so match no preset.
_WITHOUT_NVSWITCH = {"PCIE", "NVL"}


@dataclass(frozen=True)
class MatchedSweep:
    """A log's sweep with the set-up used to predict it. `notes` list the assumptions made in matching them.

    `by_default` means that neither the user nor the log chose the preset.
    """

    sweep: Sweep
    setup: Setup
    notes: tuple[str, ...]
    by_default: bool


def paths_of(logs: Logs) -> list[Path]:
    return [Path(log) for log in ([logs] if isinstance(logs, str | Path) else logs)]


def read_logs(logs: Logs, collective: str | None, ranks: int | None, nodes: int | None) -> list[Sweep]:
    sweeps: list[Sweep] = []
    rows = 0
    for path in paths_of(logs):
        found = read_log(path, collective=collective, ranks=ranks, nodes=nodes)
        sweeps += found
        rows += sum(len(sweep.time_s) for sweep in found)
        if rows > limits.MAX_MEASUREMENTS:
            raise InputError(f"{path}: the logs have over {limits.MAX_MEASUREMENTS:,} rows. Give fewer.")
    if not sweeps:
        raise InputError("give at least one log of nccl-tests or rccl-tests.")
    return sweeps


def match_setups(
    sweeps: list[Sweep], system: str | None, racks: int | None, topology_of: Callable[[str], Topology]
) -> list[MatchedSweep]:
    """Give each sweep its set-up: on `system`, or else on the preset of the GPU that its log names."""
    if racks is not None and racks < 1:
        raise InputError(f"--racks must be 1 or more, not {racks}.")
    matched = []
    for sweep in sweeps:
        notes = list(sweep.notes)
        preset_in_log = _preset_of(sweep.gpu_name)
        chosen = system if system is not None else preset_in_log or _DEFAULT
        notes += _system_notes(sweep, preset_in_log, system)
        rack = topology_of(chosen).settings().rack
        by_default = system is None and preset_in_log is None
        ranks = sweep.ranks * max(len(sweep.groups), 1)
        all_groups = replace(sweep, ranks=ranks)
        with located(sweep.source):
            if racks:
                domains = racks
                notes += _racks_notes(all_groups, rack, racks)
            elif by_default and rack and sweep.nodes is None:
                # There will be no verdict, so do not ask for --nodes.
                domains = ceil(ranks / rack.gpus)
            else:
                domains = _inferred_domains(all_groups, rack, notes)
            if domains > ranks:
                raise InputError(f"--racks is {domains}, more than the log's {ranks} ranks. Check it.")
        setup = Setup(
            chosen, domains, ranks, sweep.collective, None, sweep.groups, sweep.aggregated, sweep.forced
        )
        if domains > 1 and _asks_for_collnet(sweep):
            setup = replace(setup, in_network=True)
            notes.append(
                "The run asked for CollNet, so the network's switches are taken to reduce (SHARP). If they "
                "cannot, add --set scale_out.in_switch_reduction=false."
            )
        matched.append(MatchedSweep(sweep, setup, tuple(notes), by_default))
    return matched


def _asks_for_collnet(sweep: Sweep) -> bool:
    forced = dict(sweep.forced)
    algorithm = forced.get("NCCL_ALGO", "").lower()
    return forced.get("NCCL_COLLNET_ENABLE") == "1" or algorithm.startswith("collnet")


def _preset_of(gpu_name: str | None) -> str | None:
    words = set(re.findall("[A-Z0-9]+", (gpu_name or "").upper()))
    if words & _WITHOUT_NVSWITCH:
        return None
    return next((preset for gpu, preset in _PRESET_OF_GPU.items() if set(gpu.split()) <= words), None)


def _system_notes(sweep: Sweep, preset_in_log: str | None, given: str | None) -> list[str]:
    if given is not None:
        differs = preset_in_log not in (None, given) and given in _PRESET_OF_GPU.values()
        return [f"-t is {given}, but the log's GPU is that of {preset_in_log}."] if differs else []
    if preset_in_log:
        return [f"The preset is {preset_in_log}, from the GPU's name in the log; -t chooses another."]
    why = f"No preset is known for {sweep.gpu_name!r}" if sweep.gpu_name else "The log does not name its GPU"
    return [f"{why}, so there is no verdict, and the predictions are only those of {_DEFAULT}. Give -t."]


def _inferred_domains(sweep: Sweep, rack: Rack | None, notes: list[str]) -> int:
    """Infer the number of scale-up domains. Each host is a domain, unless it is a tray of a rack."""
    if rack is None:
        return 1
    if sweep.nodes is None and (sweep.ranks < rack.gpus or sweep.ranks % rack.gpus == 0):
        domains = ceil(sweep.ranks / rack.gpus)
        notes.append(
            f"The log does not tell its hosts, so its {sweep.ranks} ranks are taken to fill servers or "
            f"racks of {rack.gpus} GPUs. Give --nodes if they did not."
        )
        return domains
    if sweep.nodes is None:
        raise InputError(
            f"the log does not tell how many nodes its {sweep.ranks} ranks ran on. Give --nodes."
        )
    if rack.gpus_per_tray is None or sweep.nodes == 1:
        return sweep.nodes
    if sweep.ranks > sweep.nodes * rack.gpus_per_tray:
        notes.append(
            f"Its {sweep.nodes} nodes are taken as {sweep.nodes} racks, since {sweep.ranks} ranks do not fit "
            f"{sweep.nodes} trays of {rack.gpus_per_tray} GPUs; give --racks if they lie in fewer."
        )
        return sweep.nodes
    racks = ceil(sweep.nodes / max(rack.gpus // rack.gpus_per_tray, 1))
    notes.append(
        f"Its {sweep.nodes} nodes are taken as trays of {racks} {'racks' if racks > 1 else 'rack'}; "
        "give --racks if they lie in more."
    )
    return racks


def _racks_notes(sweep: Sweep, rack: Rack | None, racks: int) -> list[str]:
    """Return a note if the log's hosts suggest that the user meant something else by --racks."""
    if rack is None or sweep.nodes is None:
        return []
    if racks > sweep.nodes or (rack.gpus_per_tray is None and racks < sweep.nodes):
        return [f"Read as --racks {racks}, as asked, though the number of hosts is {sweep.nodes}."]
    if racks == sweep.nodes > 1 and sweep.ranks <= racks * (rack.gpus_per_tray or 0):
        return [
            f"--racks {racks} puts each host in a rack of its own. If they are trays that share racks, "
            f"give --nodes {racks} instead."
        ]
    return []
