"""Match a log's sweep to a set-up: the preset that it was measured on, and the domains that it spans."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import ceil

from rackfabric.base.errors import InputError, located
from rackfabric.calibration.sweeps import MeasuredSweep, Setup
from rackfabric.formats.logs import Sweep
from rackfabric.topology.gpu_names import PRESET_OF_GPU, preset_of_gpu
from rackfabric.topology.settings import Rack, ScaleOut, Settings
from rackfabric.topology.software import library_version
from rackfabric.view.words import counted

_DEFAULT = "helios"  # the preset for a log whose GPU is unknown


def matched(
    sweep: Sweep,
    system: str | None,
    racks: int | None,
    settings_of: Callable[[str], Settings],
    known_domains: int | None,
) -> MeasuredSweep:
    """Return the sweep on `system`, or else on the preset of the GPU that its log names.

    `racks` is the user's count of its domains, and `known_domains` the count that the wiring gives.
    """
    preset_in_log = preset_of_gpu(sweep.gpu_name)
    notes = [*sweep.notes, *_system_notes(sweep, preset_in_log, system)]
    by_default = system is None and preset_in_log is None
    if system is None:
        system = preset_in_log or _DEFAULT
    rack, groups = settings_of(system).rack, sweep.groups
    ranks = sweep.ranks * max(len(groups), 1)
    with located(sweep.source):
        if known_domains:
            domains = known_domains
        elif racks:
            domains = racks
            notes += _racks_notes(ranks, sweep.nodes, rack, racks)
        elif by_default and rack and sweep.nodes is None:
            domains = ceil(ranks / rack.gpus)  # There will be no verdict, so do not ask for --nodes.
        else:
            domains = (
                _inferred_domains(ranks, sweep.nodes, rack, settings_of(system).domain_noun, notes)
                if rack
                else 1
            )
        if domains > ranks:
            raise InputError(f"--racks is {domains}, more than the log's {ranks} ranks. Check it.")
    setup = Setup(system, domains, ranks, sweep.collective, None, groups, sweep.aggregated, sweep.forced)
    setup = _with_software(setup, sweep, settings_of(system).scale_out, notes)
    if domains > 1 and _asks_for_collnet(dict(sweep.forced)):
        setup = replace(setup, in_network=True)
        notes.append(
            "The run asked for CollNet, so the network's switches are taken to reduce (SHARP). If they "
            "cannot, add --set scale_out.in_switch_reduction=false."
        )
    return MeasuredSweep(
        sweep.source, setup, sweep.size_bytes, sweep.time_s, notes=tuple(notes), by_default=by_default
    )


def _with_software(setup: Setup, sweep: Sweep, scale_out: ScaleOut | None, notes: list[str]) -> Setup:
    """Add the library's version and the transport, if the log tells them."""
    setup = replace(setup, library_version=sweep.library_version and library_version(sweep.library_version))
    # To the library, an Ultra Ethernet NIC looks like RoCE.
    if setup.domains == 1 or not scale_out or (sweep.transport, scale_out.transport) == ("roce", "uec"):
        return setup
    if sweep.transport not in ("", scale_out.transport):
        notes.append(
            f"The log's transport is {sweep.transport}, where the topology has {scale_out.transport}."
        )
    return replace(setup, transport=sweep.transport)


def _asks_for_collnet(forced: Mapping[str, str]) -> bool:
    algorithm = forced.get("NCCL_ALGO", "").lower()
    return forced.get("NCCL_COLLNET_ENABLE") == "1" or algorithm.startswith("collnet")


def _system_notes(sweep: Sweep, preset_in_log: str | None, given: str | None) -> list[str]:
    if given is not None:
        differs = preset_in_log not in (None, given) and given in PRESET_OF_GPU.values()
        return [f"-t is {given}, but the log's GPU is that of {preset_in_log}."] if differs else []
    if preset_in_log:
        return [f"The preset is {preset_in_log}, from the GPU's name in the log; -t chooses another."]
    why = f"No preset is known for {sweep.gpu_name!r}" if sweep.gpu_name else "The log does not name its GPU"
    return [f"{why}, so there is no verdict, and the predictions are only those of {_DEFAULT}. Give -t."]


def _inferred_domains(ranks: int, nodes: int | None, rack: Rack, noun: str, notes: list[str]) -> int:
    """Infer the number of scale-up domains. Each host is a domain, unless it is a tray of a rack."""
    if nodes is None:
        if ranks > rack.gpus and ranks % rack.gpus:
            raise InputError(f"the log does not tell how many nodes its {ranks} ranks ran on. Give --nodes.")
        notes.append(
            f"The log does not tell its hosts, so its {ranks} ranks are taken to fill {noun}s "
            f"of {rack.gpus} GPUs. Give --nodes if they did not."
        )
        return ceil(ranks / rack.gpus)
    if rack.gpus_per_tray is None or nodes == 1:
        return nodes
    if ranks > nodes * rack.gpus_per_tray:
        notes.append(
            f"Its {nodes} nodes are taken as {nodes} racks, since {ranks} ranks do not fit "
            f"{nodes} trays of {rack.gpus_per_tray} GPUs; give --racks if they lie in fewer."
        )
        return nodes
    racks = ceil(nodes / rack.host_count)
    notes.append(
        f"Its {nodes} nodes are taken as trays of {counted(racks, 'rack')}; give --racks if they lie in more."
    )
    return racks


def _racks_notes(ranks: int, nodes: int | None, rack: Rack | None, racks: int) -> list[str]:
    """Return a note if the log's hosts suggest that the user meant something else by --racks."""
    if rack is None or nodes is None:
        return []
    if racks > nodes or (rack.gpus_per_tray is None and racks < nodes):
        return [f"Read as --racks {racks}, as asked, though the number of hosts is {nodes}."]
    if racks == nodes > 1 and ranks <= racks * (rack.gpus_per_tray or 0):
        return [
            f"--racks {racks} puts each host in a rack of its own. If they are trays that share racks, "
            f"give --nodes {racks} instead."
        ]
    return []
