"""Size and wire a dragonfly: groups of fully meshed switches, every group cabled to every other."""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil, comb, floor

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.topology.builder import WiringBuilder
from rackfabric.topology.clos import add_leaves, switch_hop_s
from rackfabric.topology.clos_sizing import DoesNotFitError, size_or_explain
from rackfabric.topology.settings import ScaleOut
from rackfabric.topology.wiring import GROUP_GLOBAL, GROUP_LOCAL, Graph, Stage


@dataclass(frozen=True)
class DragonflySize:
    count: int  # of groups
    switches: int  # in each group
    local_cables: int  # between two switches of a group
    global_cables: int  # between two groups

    @property
    def cables(self) -> int:
        """The cables between the switches of one plane."""
        local = self.count * comb(self.switches, 2) * self.local_cables
        return local + comb(self.count, 2) * self.global_cables


def add_dragonfly(
    builder: WiringBuilder, out: ScaleOut, groups: DragonflySize, racks: int, slots: int
) -> Stage:
    """Add every plane's switches and cables, and return the stage that the GPUs plug into."""
    switches, gpus, planes = groups.count * groups.switches, builder.nodes[0], out.plane_count
    switch_of_gpu = (gpus.owners * slots + gpus.numbers // out.gpus_per_nic) * switches // (racks * slots)
    nics = add_leaves(builder, out, switch_of_gpu, switches)
    if switches == 1:
        return nics
    first_node, first_bundle = builder.nodes[-1].first, builder.bundle_count
    in_planes = switches * np.arange(planes)[:, None]
    source, target = ((in_planes + end).ravel() for end in _links(groups))
    is_local = source // groups.switches == target // groups.switches
    tier = np.where(is_local, GROUP_LOCAL, GROUP_GLOBAL)
    latency_s = np.where(is_local, switch_hop_s(out, out.spine_cable), switch_hop_s(out, out.core_cable))
    bundles = builder.add_links(first_node + source, first_node + target, tier, out.port_rate, latency_s)
    return replace(nics, above=Graph(first_node, switches, first_bundle, bundles // planes, planes))


def size_dragonfly(out: ScaleOut, racks: int, slots: int, noun: str = "rack") -> DragonflySize:
    """Return the groups for a cluster's racks, or raise InputError with what would fit."""
    return size_or_explain(partial(_size, slots=slots), out, racks, noun)


def _size(out: ScaleOut, racks: int, slots: int) -> DragonflySize:
    """Split each switch's ports as Kim et al. do: two local ports and one global port for each NIC port."""
    if out.tiers:
        raise DoesNotFitError("a dragonfly has groups (scale_out.pods), not tiers")
    nic_ports = floor(out.radix / (1 + 2 / out.leaf_ratio + 1 / out.spine_ratio) + 1e-9)
    local_ports, global_ports = floor(2 * nic_ports / out.leaf_ratio), floor(nic_ports / out.spine_ratio)
    if nic_ports < out.ports_per_plane or not local_ports or not global_ports:
        raise DoesNotFitError("a switch has no room for a GPU, a local link and a global link")
    gpus = racks * slots
    switches = ceil(gpus / (nic_ports // out.ports_per_plane))
    count = out.pods or ceil(switches / (local_ports + 1))
    each = ceil(switches / count)
    if count * each > limits.MAX_IMPORTED_NODES:
        raise DoesNotFitError(
            f"a plane takes {count * each:,} switches, over the limit of {limits.MAX_IMPORTED_NODES:,}"
        )
    if count > gpus:
        raise DoesNotFitError(f"{count:,} groups would leave one without a GPU")
    if each - 1 > local_ports:
        raise DoesNotFitError(f"a group of {each:,} switches cannot be meshed with {local_ports} local ports")
    if count - 1 > each * global_ports:
        raise DoesNotFitError(
            f"{count:,} groups cannot be joined with {each * global_ports:,} global ports each"
        )
    global_cables = each * global_ports // max(count - 1, 1)
    return DragonflySize(count, each, local_ports // max(each - 1, 1), global_cables)


def _links(groups: DragonflySize) -> tuple[Ints, Ints]:
    """Return the two ends of every directed link in one plane."""
    count, each = groups.count, groups.switches
    group, a, step, _ = np.indices((count, each, each - 1, groups.local_cables))
    local = group * each + a, group * each + (a + step + 1) % each

    # A group's global cables go to its switches round-robin, in order of the group at the other end.
    group, step, nth = np.indices((count, count - 1, groups.global_cables))
    other, step_back = (group + step + 1) % count, count - 2 - step
    source = group * each + (step * groups.global_cables + nth) % each
    target = other * each + (step_back * groups.global_cables + nth) % each
    return np.append(local[0], source), np.append(local[1], target)
