"""From logs to set-ups: which preset a log was taken on, and how its hosts lie in scale-up domains."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from rackfabric import limits
from rackfabric.errors import InputError
from rackfabric.files.where import located
from rackfabric.measured.logs import Sweep, read_log
from rackfabric.measured.table import Setup
from rackfabric.topology.presets import Topology
from rackfabric.topology.settings import Rack

Logs = str | Path | Iterable[str | Path]

_DEFAULT = "helios"
_PRESET_OF_GPU = {
    "MI455X": "helios",
    "MI355X": "mi355x",
    "MI300X": "mi300x",
    "GB300": "gb300-nvl72",
    "GB200": "gb200-nvl72",
    "B200": "b200",
    "H200": "h200",
    "H100": "h100",
    "H800": "h800",
    "A100": "a100",
}
_WITHOUT_NVSWITCH = {"PCIE", "NVL"}


@dataclass(frozen=True)
class Placed:
    """A log's sweep, the set-up that predicts it, and what was taken for granted on the way."""

    sweep: Sweep
    setup: Setup
    notes: tuple[str, ...]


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


def place(
    sweeps: list[Sweep], system: str | None, racks: int | None, topology_of: Callable[[str], Topology]
) -> list[Placed]:
    """Give each sweep its set-up: on `system`, or else on the preset of the GPU that its log names."""
    if racks is not None and racks < 1:
        raise InputError(f"--racks must be 1 or more, not {racks}.")
    placed = []
    for sweep in sweeps:
        notes = list(sweep.notes)
        chosen = _system(sweep, notes) if system is None else system
        rack = topology_of(chosen).settings().rack
        with located(sweep.source):
            domains = racks or _domains(sweep, rack, notes)
            if domains > sweep.ranks:
                raise InputError(f"--racks is {domains}, more than the log's {sweep.ranks} ranks. Check it.")
        placed.append(Placed(sweep, Setup(chosen, domains, sweep.ranks, sweep.collective), tuple(notes)))
    return placed


def _system(sweep: Sweep, notes: list[str]) -> str:
    words = set(re.findall("[A-Z0-9]+", (sweep.gpu_name or "").upper()))
    for gpu, preset in _PRESET_OF_GPU.items():
        if gpu in words and not words & _WITHOUT_NVSWITCH:
            notes.append(f"The preset is {preset}, from the GPU's name in the log; -t chooses another.")
            return preset
    why = f"No preset is known for {sweep.gpu_name!r}" if sweep.gpu_name else "The log does not name its GPU"
    notes.append(f"{why}, so the default, {_DEFAULT}, is used. If that is not your system, give -t.")
    return _DEFAULT


def _domains(sweep: Sweep, rack: Rack | None, notes: list[str]) -> int:
    """A host is a server, and so a domain, unless it is a tray of a larger rack."""
    if rack is None:
        return 1
    if sweep.nodes is None:
        raise InputError(
            f"the log does not tell how many nodes its {sweep.ranks} ranks ran on. Give --nodes."
        )
    if rack.gpus_per_tray is None or sweep.ranks > sweep.nodes * rack.gpus_per_tray:
        return sweep.nodes
    racks = -(-sweep.nodes // max(rack.gpus // rack.gpus_per_tray, 1))
    if sweep.nodes > 1:
        notes.append(
            f"Its {sweep.nodes} nodes are taken as trays of {racks} rack{'s' * (racks > 1)}; "
            "give --racks if they lie in more."
        )
    return racks
