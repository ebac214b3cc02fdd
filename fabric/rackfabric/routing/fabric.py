"""What every kind of network offers a router, and the simplest kind: the full mesh."""

from typing import Protocol

from rackfabric.base.arrays import Floats, Ints
from rackfabric.routing.recorder import Hashes, LoadRecorder, Transfers, uniform
from rackfabric.routing.resources import Resources
from rackfabric.topology.wiring import Mesh


class Fabric(Protocol):
    """The paths between the nodes of one network.

    A pair's width is the maximum flow between its nodes, with the links' routing weights as capacities. Only
    pairs with a width above 0 may be spread or pinned.
    """

    def width(self, source: Ints, target: Ints) -> Floats:
        """Return each pair's width, which is 0 if no path joins it."""

    def latency_s(self, source: Ints, target: Ints) -> Floats:
        """Return the latency of each pair's longest path."""

    def spread(self, transfers: Transfers, recorder: LoadRecorder) -> None:
        """Stripe each transfer over all its shortest paths, by weight."""

    def pin(self, transfers: Transfers, hashes: Hashes, recorder: LoadRecorder) -> None:
        """Put each transfer on one path, which its hash chooses."""


class MeshFabric:
    """A pair of GPUs has its own link and no other, since GPUs of a mesh do not forward."""

    def __init__(self, mesh: Mesh, resources: Resources) -> None:
        self.mesh = mesh
        self._resources = resources

    def _bundle(self, source: Ints, target: Ints) -> Ints:
        return self.mesh.first_bundle + source * self.mesh.slots + self._resources.wiring.gpus.numbers[target]

    def width(self, source: Ints, target: Ints) -> Floats:
        return self._resources.weight[self._bundle(source, target)]

    def latency_s(self, source: Ints, target: Ints) -> Floats:
        return self._resources.wiring.bundles.latency_s[self._bundle(source, target)]

    def spread(self, transfers: Transfers, recorder: LoadRecorder) -> None:
        recorder.add(self._bundle(transfers.source, transfers.target), transfers.amount, transfers.flow)

    def pin(self, transfers: Transfers, hashes: Hashes, recorder: LoadRecorder) -> None:
        link = self._resources.pick_link(self._bundle(transfers.source, transfers.target), uniform(hashes))
        recorder.add(link, transfers.amount, transfers.flow)
