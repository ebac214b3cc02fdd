"""Route listed transfers: choose the network, apply its policy, and relay where there is no direct path."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, PatchedArray, distinct_pairs, expand, offsets, slices
from rackfabric.base.errors import NoAnswerError
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.fabric import Fabric, MeshFabric
from rackfabric.routing.islands import hops_apart, islands
from rackfabric.routing.recorder import Hashes, LoadRecorder, Transfers, rehash
from rackfabric.routing.resources import Resources
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import Graph, Mesh, Stage

_ENTRIES_AT_ONCE = 1 << 22
_Weigh = Callable[[Ints, Ints, Ints], Floats]


class CutError(NoAnswerError):
    """Some GPUs have no path to others."""

    def __init__(self, source: Ints, target: Ints, advice: str = "") -> None:
        super().__init__(f"GPU {source[0]} cannot reach GPU {target[0]}.")
        self.source, self.target, self.advice = source, target, advice


class Router:
    """The routes of a cluster under one set of faults.

    `domain` is each GPU's scale-up domain, where each island of a broken domain counts as a domain.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.policy = cluster.settings.routing
        self.resources = Resources(cluster)
        self.domain = islands(cluster, self.resources.weight)
        self.scale_up = self._fabric(cluster.wiring.scale_up)
        self.relay_gpus: Ints | None = None  # the GPUs that may relay; None is all

    def relaying_through(self, gpus: Ints) -> "Router":
        """Return a router that relays only through these GPUs."""
        _ = self.scale_out  # Built now, so that the copy shares it.
        router = copy(self)
        router.relay_gpus = gpus
        return router

    def _fabric(self, shape: Stage | Mesh | Graph) -> Fabric:
        if isinstance(shape, Stage):
            return self._stage(shape)
        if isinstance(shape, Mesh):
            return MeshFabric(shape, self.resources)
        from rackfabric.routing.graph import GraphFabric  # imports numba

        return GraphFabric(shape, self.resources)

    def _stage(self, stage: Stage) -> ClosFabric:
        return ClosFabric(stage, self.resources, self._fabric(stage.above) if stage.above else None)

    @cached_property
    def scale_out(self) -> ClosFabric | None:
        stage = self.cluster.wiring.scale_out
        return self._stage(stage) if stage else None

    @cached_property
    def nic_weight(self) -> PatchedArray:
        """The summed weight of each GPU's working NICs."""
        if self.scale_out is None:
            return PatchedArray(np.broadcast_to(0.0, self.cluster.gpus))
        down = self.scale_out.down
        healthy = self.cluster.wiring.shared(("NIC weight", self.policy), lambda: down.base.sum(axis=1))
        return PatchedArray(healthy, down.rows, down.values.sum(axis=1))

    def relays_in(self, domains: Ints, for_nics: bool = False) -> Ints:
        """Return `members` for some domains, with -1 in place of each GPU that may not relay.

        `for_nics` asks for the GPUs that relay out of the domain, and not for those that relay within it.
        """
        gpus = self.members[domains]
        if for_nics and len(self._backup_gpus):
            is_backup = np.isin(gpus, self._backup_gpus)
            gpus = np.where(is_backup | ~is_backup.any(axis=1, keepdims=True), gpus, -1)
        return gpus if self.relay_gpus is None else np.where(np.isin(gpus, self.relay_gpus), gpus, -1)

    @cached_property
    def _backup_gpus(self) -> Ints:
        """Under `relay = rails`, the relay of each GPU with no NIC: the next GPU that has one."""
        weight, cluster = self.nic_weight, self.cluster
        without: Ints = weight.rows[(weight.values == 0) & (cluster.compute_health[weight.rows] > 0)]
        if cluster.settings.relay != "rails" or cluster.wiring.rail.any() or not len(without):
            return without[:0]
        gpus = self.members[self.domain[without]]
        has_nic = (gpus >= 0) & (weight[np.maximum(gpus, 0).ravel()].reshape(gpus.shape) > 0)
        ahead = np.where(has_nic, (gpus - without[:, None]) % cluster.gpus, cluster.gpus)
        return np.asarray(gpus[np.arange(len(gpus)), ahead.argmin(axis=1)][has_nic.any(axis=1)])

    @cached_property
    def members(self) -> Ints:
        """A row for each domain: its GPUs, padded with -1."""

        def by_domain() -> Ints:
            domain = self.domain.whole()
            counts = np.bincount(domain)
            table = np.full((len(counts), int(counts.max())), -1)
            table[expand(counts)] = np.argsort(domain, kind="stable")
            return table

        return by_domain() if len(self.domain.rows) else self.cluster.wiring.shared("members", by_domain)

    @cached_property
    def relay_latency_s(self) -> float:
        return self.cluster.settings.scale_up.latency

    @property
    def ecmp_paths(self) -> int:
        """The paths that ECMP hashes a pair onto in each plane: one for each connection of each port."""
        out = self.cluster.settings.scale_out
        return self.policy.connections * (out.ports_per_plane if out else 0)

    def route(self, transfers: Transfers, recorder: LoadRecorder) -> None:
        """Load the links with transfers between GPUs, or raise CutError."""
        inside = self.domain[transfers.source] == self.domain[transfers.target]
        self.route_inside(transfers[inside], recorder)
        self.route_across(transfers[~inside], recorder)

    def out_width(self, source: Ints, target: Ints) -> Floats:
        """Return the weight that scale-out can carry between each pair without a relay."""
        width = np.zeros(len(source))
        if self.scale_out is not None:
            meet = self.cluster.wiring.rail[source] == self.cluster.wiring.rail[target]
            width[meet] = self.scale_out.width(source[meet], target[meet])
        return width

    def _hashes(self, transfers: Transfers) -> Hashes:
        seeded = rehash(np.full(len(transfers), self.cluster.seed, np.uint64), 0)
        return rehash(rehash(seeded, transfers.source), transfers.target)

    def _send_on_scale_up(self, transfers: Transfers, recorder: LoadRecorder, extra_s: float = 0.0) -> None:
        if not len(transfers):
            return
        latency_s = self.scale_up.latency_s(transfers.source, transfers.target)
        recorder.add_latency(transfers.flow, latency_s + extra_s, scale_out=False)
        if self.policy.scale_up == "hashed":
            self.scale_up.pin(transfers, self._hashes(transfers), recorder)
        else:
            self.scale_up.spread(transfers, recorder)

    def _send_on_scale_out(self, transfers: Transfers, recorder: LoadRecorder, extra_s: float = 0.0) -> None:
        if not len(transfers) or self.scale_out is None:
            return
        latency_s = self.scale_out.latency_s(transfers.source, transfers.target)
        recorder.add_latency(transfers.flow, latency_s + extra_s, scale_out=True)
        if self.policy.scale_out == "ecmp" and not recorder.sprays:
            self.scale_out.spread_then_pin(transfers, self._hashes(transfers), self.ecmp_paths, recorder)
        else:
            self.scale_out.spread(transfers, recorder)

    def route_inside(self, transfers: Transfers, recorder: LoadRecorder, extra_s: float = 0.0) -> None:
        """Route within domains: over scale-up, else over scale-out, else through other GPUs."""
        if not len(transfers):
            return
        direct = self.scale_up.width(transfers.source, transfers.target) > 0
        self._send_on_scale_up(transfers[direct], recorder, extra_s)
        if direct.all():
            return
        rest = transfers[~direct]
        if isinstance(self.cluster.wiring.scale_up, Graph):  # every node forwards already
            raise CutError(rest.source, rest.target)
        recorder.relayed = True
        outside = self.out_width(rest.source, rest.target) > 0
        self._send_on_scale_out(rest[outside], recorder, extra_s)
        if outside.all():
            return
        rest = rest[~outside]
        self.check_relaying(rest.source, rest.target)
        stuck = self._relay_inside(rest, self._width_through, recorder, extra_s)
        if len(stuck):
            _raise_if_any(self._relay_inside(stuck, self._width_if_nearer, recorder, extra_s))

    def _width_through(self, via: Ints, source: Ints, target: Ints) -> Floats:
        return np.minimum(self.scale_up.width(source, via), self.scale_up.width(via, target))

    def _width_if_nearer(self, via: Ints, source: Ints, target: Ints) -> Floats:
        before, after = (hops_apart(self.scale_up, self.domain, gpu, target) for gpu in (source, via))
        return np.where(after < before, self.scale_up.width(source, via), 0.0)

    def _relay_inside(
        self, transfers: Transfers, weigh: _Weigh, recorder: LoadRecorder, extra_s: float
    ) -> Transfers:
        """Route within a domain through relays, weighted by `weigh`. Return the transfers with no relay."""
        source = transfers.source
        pieces, via, stuck = self._split_over_relays(
            transfers, source, transfers.target, source, weigh, for_nics=False
        )
        self.route_inside(pieces.between(pieces.source, via), recorder)
        self.route_inside(pieces.between(via, pieces.target), recorder, extra_s + self.relay_latency_s)
        return transfers[stuck]

    def route_across(self, transfers: Transfers, recorder: LoadRecorder) -> None:
        """Route between domains. A GPU with no working NIC receives through the others of its domain."""
        if not len(transfers):
            return
        rack = self.cluster.domain
        recorder.relayed |= bool((rack[transfers.source] == rack[transfers.target]).any())
        no_nic = self.nic_weight[transfers.target] == 0
        self._relay_at_either_end(transfers[~no_nic], recorder, 0.0)
        if no_nic.any():
            rest = transfers[no_nic]
            self.check_relaying(rest.source, rest.target)
            pieces, via = self.relay_at_receiver(rest, recorder)
            try:
                self._relay_at_either_end(pieces.between(pieces.source, via), recorder, self.relay_latency_s)
            except CutError as cut:  # name the GPUs that the user knows, not their relays
                lost = (rest.source == cut.source[0]) & (
                    self.domain[rest.target] == self.domain[cut.target[:1]]
                )
                raise CutError(rest.source[lost], rest.target[lost]) from None

    def relay_at_receiver(self, transfers: Transfers, recorder: LoadRecorder) -> tuple[Transfers, Ints]:
        """Route the last leg to targets without NICs; return the pieces, and the relay of each."""
        unused = np.zeros(len(transfers), np.int64)
        pieces, via, stuck = self._split_over_relays(
            transfers, unused, transfers.target, transfers.target, lambda via, _s, _t: self.nic_weight[via]
        )
        _raise_if_any(transfers[stuck])
        self._last_leg(pieces, via, recorder)
        return pieces, via

    def _last_leg(self, pieces: Transfers, via: Ints, recorder: LoadRecorder) -> None:
        recorder.relayed = True
        self.route_inside(pieces.between(via, pieces.target), recorder)

    def _relay_at_either_end(self, transfers: Transfers, recorder: LoadRecorder, extra_s: float) -> None:
        """Send directly or relay at the sender's end. If neither works, relay at the receiver's end too."""
        rest = self._relay_at_sender(transfers, recorder, extra_s)
        if not len(rest):
            return

        def reached(via: Ints, domain: Ints, _target: Ints) -> Floats:
            """Weigh a receiver's relay by the widest path to it from any GPU of the sender's domain."""
            domain, via, place = distinct_pairs(domain, via)
            senders = self.relays_in(domain, for_nics=True)
            widths = self.out_width(senders.ravel(), np.repeat(via, senders.shape[1])).reshape(senders.shape)
            widest: Floats = (widths * (senders >= 0)).max(axis=1)
            return widest[place]

        pieces, via, stuck = self._split_over_relays(
            rest, self.domain[rest.source], rest.target, rest.target, reached
        )
        _raise_if_any(rest[stuck])
        self._last_leg(pieces, via, recorder)
        _raise_if_any(
            self._relay_at_sender(
                pieces.between(pieces.source, via), recorder, extra_s + self.relay_latency_s
            )
        )

    def _relay_at_sender(self, transfers: Transfers, recorder: LoadRecorder, extra_s: float) -> Transfers:
        """Send directly, or through the GPUs of the sender's domain that can. Return the rest."""
        direct = self.out_width(transfers.source, transfers.target) > 0
        self._send_on_scale_out(transfers[direct], recorder, extra_s)
        rest = transfers[~direct]
        if not len(rest):
            return rest
        self.check_relaying(rest.source, rest.target)
        recorder.relayed = True
        pieces, via, stuck = self._split_over_relays(
            rest, self.domain[rest.source], rest.target, rest.source, lambda via, _, t: self.out_width(via, t)
        )
        self.route_inside(pieces.between(pieces.source, via), recorder)
        self._send_on_scale_out(pieces.between(via, pieces.target), recorder, extra_s + self.relay_latency_s)
        return rest[stuck]

    def _split_over_relays(
        self,
        transfers: Transfers,
        first: Ints,
        second: Ints,
        gpu_in_domain: Ints,
        weigh: _Weigh,
        for_nics: bool = True,
    ) -> tuple[Transfers, Ints, Bools]:
        """Split transfers over the relays in the domain of `gpu_in_domain`.

        Each relay's weight is `weigh(relay, first, second)`. Return the pieces, the relay of each, and which
        transfers have no relay.
        """
        first, second, case = distinct_pairs(first, second)
        domain = np.empty(len(first), np.int64)
        domain[case] = self.domain[gpu_in_domain]
        found = []
        for part in slices(len(first), _ENTRIES_AT_ONCE // self.members.shape[1]):
            relays = self.relays_in(domain[part], for_nics)
            row, column = np.nonzero(relays >= 0)
            via = relays[row, column]
            row += part.start
            weight = weigh(via, first[row], second[row])
            found.append((row[weight > 0], via[weight > 0], weight[weight > 0]))
        row, via, weight = (np.concatenate(part) for part in zip(*found, strict=True))
        counts = np.bincount(row, minlength=len(first))
        index, nth = expand(counts[case])
        choice = offsets(counts)[case[index]] + nth
        share = weight / np.bincount(row, weights=weight, minlength=len(first))[row]
        return transfers.split(index, share[choice]), via[choice], counts[case] == 0

    def check_relaying(self, source: Ints, target: Ints) -> None:
        """Raise CutError for these pairs, which need a relay, if relaying is off."""
        if self.cluster.settings.relay == "never":
            raise CutError(source, target, "Set routing.relay=needed to relay through other GPUs.")


def _raise_if_any(transfers: Transfers) -> None:
    if len(transfers):
        raise CutError(transfers.source, transfers.target)
