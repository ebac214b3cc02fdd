"""Routing through one level of a Clos, and so, level by level, through all of it.

A transfer is split over the level's lanes (switches of a rack, planes, spines or cores). A lane's weight
is the least of the link up, the link down, and what the levels above can carry between their ends. On a
Clos that is the maximum flow. Nodes with the same switches and surviving links are equivalent: they are
of one kind, and each kind is worked out once.
"""

from functools import cached_property, partial

import numpy as np

from rackfabric.base.arrays import (
    Floats,
    Ints,
    PatchedArray,
    distinct,
    distinct_pairs,
    distinct_rows,
    offsets,
    ratio,
    slices,
    sum_by,
)
from rackfabric.collectives.traffic import Pairs
from rackfabric.routing.fabric import Fabric
from rackfabric.routing.recorder import Hashes, LoadRecorder, Transfers, rehash, uniform
from rackfabric.routing.resources import Resources
from rackfabric.topology.wiring import Stage

_FEW_MEMBERS = 256
_PAIRS_AT_ONCE = 1 << 18
_ENTRIES_AT_ONCE = 1 << 18
_MOST_SHARES = 1 << 25
_MOST_CACHED_KINDS = 6_000  # their table of widths takes 288 MB
# A damaged fabric caches its table of widths only if it has at most this many entries per requested pair.
_TABLE_ENTRIES_FOR_A_PAIR = 16


class ClosFabric:
    """A `Fabric` between the lower nodes of a stage."""

    def __init__(self, stage: Stage, resources: Resources, above: Fabric | None) -> None:
        self.stage, self.above, self._resources = stage, above, resources
        self.first_up = stage.first_bundle
        self.first_down = stage.first_bundle + stage.upper.size
        self.lanes = stage.upper.shape[1]
        self._joins_nics = stage is resources.wiring.scale_out
        self._is_shared = self._joins_nics and resources.wiring.gpus_per_nic > 1
        self._is_behind_pcie = self._joins_nics and resources.cluster.settings.scale_up.design == "pcie"
        self.up, self.down = self._lane_weights(self.first_up), self._lane_weights(self.first_down)
        self._healthy_example, self._example, self.kind = self._kinds()
        self._widths: Floats | None = None
        self.is_healthy: bool = not len(self.up.rows) and (
            above is None or (isinstance(above, ClosFabric) and above.is_healthy)
        )

    def _lane_weights(self, first_bundle: int) -> PatchedArray:
        """Return nodes x lanes of the weights of one direction's bundles."""
        weight, upper = self._resources.weight, self.stage.upper
        healthy = weight.base[first_bundle : first_bundle + upper.size].reshape(upper.shape)
        changed = weight.rows - first_bundle
        nodes = distinct(changed[(changed >= 0) & (changed < upper.size)] // self.lanes)[0]
        if self._is_shared:
            wiring, key = self._resources.wiring, (first_bundle, self._resources.cluster.settings.routing)
            healthy = wiring.shared(
                ("weights of shared NICs", *key),
                lambda: weight.base[self.bundles(first_bundle, np.arange(len(upper)))],
            )
            nodes = wiring.nic_users(nodes)[0]
        return PatchedArray(healthy, nodes, weight[self.bundles(first_bundle, nodes)])

    def _nic_holders(self, nodes: Ints) -> Ints:
        """Return the nodes whose bundles these use: their own, unless they are GPUs that share NICs."""
        return self._resources.wiring.nic_holder(nodes) if self._is_shared else nodes

    def bundles(self, first_bundle: int, nodes: Ints) -> Ints:
        """Return nodes x lanes of one direction's bundles; `nodes` count from the first lower node."""
        bundles: Ints = first_bundle + self._nic_holders(nodes)[:, None] * self.lanes + np.arange(self.lanes)
        return bundles

    def _kinds(self) -> tuple[Ints, Ints, PatchedArray]:
        """Return one node of each healthy kind, one of each kind, and every node's kind.

        Damaged nodes get kinds of their own.
        """
        # A cable fails in both directions, so the uplinks alone decide a node's kind.
        up, cluster = self.up, self._resources.cluster
        # In a regular Clos a node's first switch determines the others. In a real fabric it need not.
        first_above = self.stage.upper if cluster.wiring.site and self._joins_nics else self.stage.upper[:, 0]
        healthy_example, healthy = cluster.wiring.shared(
            ("kinds", self.first_up, cluster.settings.routing),
            lambda: distinct_rows(np.column_stack((up.base, first_above))),
        )
        if not len(up.rows):
            return healthy_example, healthy_example, PatchedArray(healthy)
        new_examples, new_kind = distinct_rows(np.column_stack((up.values, first_above[up.rows])))
        kind = PatchedArray(healthy, up.rows, len(healthy_example) + new_kind)
        example = np.zeros(len(healthy_example) + len(new_examples), np.int32)
        example[kind.whole()] = np.arange(len(kind))
        return healthy_example, example, kind

    def lane_widths(self, source: Ints, target: Ints) -> Floats:
        """Return pairs x lanes of weights; `source` and `target` count from the first lower node."""
        widths: Floats = np.minimum(self.up[source], self.down[target])
        # Damage makes many kinds, but leaves their switches the same. So the levels above are asked only
        # about each pair of healthy kinds.
        first, second, place = distinct_pairs(self.kind.base[source], self.kind.base[target])
        ingress, egress = (self.stage.upper[self._healthy_example[kind]] for kind in (first, second))
        apart = ingress != egress
        if apart.any():
            onward = np.full(apart.shape, np.inf)
            onward[apart] = self.above.width(ingress[apart], egress[apart]) if self.above else 0.0
            np.minimum(widths, onward.take(place, axis=0), out=widths)
        return widths

    def _kind_widths(self, source_kind: Ints, target_kind: Ints) -> Floats:
        widths = np.empty((len(source_kind), self.lanes))
        for part in slices(len(widths), _ENTRIES_AT_ONCE // self.lanes):
            widths[part] = self.lane_widths(
                self._example[source_kind[part]], self._example[target_kind[part]]
            )
        return widths

    @cached_property
    def lane_shares(self) -> Floats:
        """Kinds x lanes: how a node splits what it sends to one of its own kind."""
        weight = self.up[self._example]
        return ratio(weight, weight.sum(axis=1, keepdims=True))

    def kind_of(self, nodes: Ints) -> Ints:
        return self.kind[nodes - self.stage.first_lower]

    def width(self, source: Ints, target: Ints) -> Floats:
        first, second = self.kind_of(source), self.kind_of(target)
        kinds = len(self._example)
        few_pairs = self._widths is None and len(source) * _TABLE_ENTRIES_FOR_A_PAIR < kinds * kinds
        if (few_pairs and not self.is_healthy) or kinds > _MOST_CACHED_KINDS:
            first, second, place = distinct_pairs(first, second)
            return np.asarray(self._kind_widths(first, second).sum(axis=1) / self.stage.shared_by)[place]
        if self._widths is None:
            cluster, unknown = self._resources.cluster, partial(np.full, kinds * kinds, np.nan)
            key = ("widths", self.first_up, cluster.settings.routing)
            self._widths = cluster.wiring.shared(key, unknown) if self.is_healthy else unknown()
        pair = first * kinds + second
        new = np.isnan(self._widths[pair])
        if new.any():
            first, second, _ = distinct_pairs(first[new], second[new])
            for part in slices(len(first), _PAIRS_AT_ONCE):
                widths = self._kind_widths(first[part], second[part]).sum(axis=1)
                self._widths[first[part] * kinds + second[part]] = widths / self.stage.shared_by
        return self._widths.take(pair)

    def latency_s(self, source: Ints, target: Ints) -> Floats:
        latency_s = np.full(len(source), 2 * self.stage.latency_s)
        if self.above is None:
            return latency_s
        # The lanes of a Clos are equally long; those of a damaged dragonfly need not be.
        lanes = slice(1) if isinstance(self.above, ClosFabric) else slice(None)
        ingress, egress = (self.stage.upper[end - self.stage.first_lower, lanes] for end in (source, target))
        onward_s, apart = np.zeros(ingress.shape), ingress != egress
        onward_s[apart] = self.above.latency_s(ingress[apart], egress[apart])
        latency_s += onward_s.max(axis=1)
        return latency_s

    def _shares(self, transfers: Transfers) -> tuple[Floats, Ints, Ints, Ints]:
        """Return the lane shares and upper ends of each distinct pair of kinds, and each transfer's row."""
        first, second, place = distinct_pairs(self.kind_of(transfers.source), self.kind_of(transfers.target))
        shares = self._kind_widths(first, second)
        shares /= shares.sum(axis=1, keepdims=True)
        return shares, self.stage.upper[self._example[first]], self.stage.upper[self._example[second]], place

    def _load_ends(self, transfers: Transfers, shares: Floats, place: Ints, recorder: LoadRecorder) -> None:
        if self._is_behind_pcie:
            for way, end in enumerate((transfers.source, transfers.target)):
                recorder.add(self._resources.pcie_links(end)[way], transfers.amount, transfers.flow)
        for first, end in ((self.first_up, transfers.source), (self.first_down, transfers.target)):
            row = self._nic_holders(end - self.stage.first_lower)
            low, high = int(row.min()), int(row.max()) + 1
            is_many = (
                max(len(row) * self.lanes / 32, self.stage.upper.size) > 2**15 and 2 * len(row) > high - low
            )
            if is_many and recorder.is_dense_with(len(row) * self.lanes):
                from scipy.sparse import coo_array

                # A sparse product never writes out transfers x lanes, and is about ten times faster. Small
                # clusters do without, since importing SciPy would take longer than all their routing.
                sent = coo_array((transfers.amount, (row - low, place)), shape=(high - low, len(shares)))
                own = slice(first + low * self.lanes, first + high * self.lanes)
                recorder.total[own] += np.asarray(sent @ shares).ravel()
            elif recorder.kept is not None:
                kept = recorder.kept[first + low * self.lanes : first + high * self.lanes]
                lanes = np.flatnonzero(kept.reshape(-1, self.lanes).any(axis=0))
                amounts = shares[:, lanes][place] * transfers.amount[:, None]
                recorder.add(first + row[:, None] * self.lanes + lanes, amounts, transfers.flow[:, None])
            else:
                bundles = self.bundles(first, row)
                recorder.add(bundles, shares[place] * transfers.amount[:, None], transfers.flow[:, None])

    def spread(self, transfers: Transfers, recorder: LoadRecorder) -> None:
        # Summed loads take memory for each pair of kinds. With few kinds, all transfers go in one batch.
        has_few_kinds = recorder.summed and len(self._example) ** 2 * self.lanes <= _MOST_SHARES
        for part in slices(len(transfers), len(transfers) if has_few_kinds else _PAIRS_AT_ONCE):
            some = transfers[part]
            shares, ingress, egress, place = self._shares(some)
            self._load_ends(some, shares, place, recorder)
            if self.above is None:
                continue
            if recorder.summed:
                amounts = shares * sum_by(place, some.amount, len(shares))[:, None]
                onward = Transfers.of(Pairs.of(ingress, egress, amounts))
                if self._joins_nics:
                    recorder.note_between_leaves(onward)
                self.above.spread(onward, recorder)
            else:
                self.above.spread(self._onward(some, shares, ingress, egress, place)[0], recorder)

    def takes_table(self, nodes: Ints) -> bool:
        """Tell whether some nodes are of few enough kinds for `spread_table`."""
        return bool(len(distinct(self.kind_of(nodes))[0]) ** 2 * self.lanes <= _MOST_SHARES)

    def spread_table(self, nodes: Ints, amounts: Floats, recorder: LoadRecorder) -> Floats:
        """Sum the loads of nodes x nodes of amounts, without listing the pairs. Return the paths' latencies.

        A node's links depend only on what it exchanges with each kind.
        """
        kinds, kind = distinct(self.kind_of(nodes))
        order, starts = np.argsort(kind, kind="stable"), offsets(np.bincount(kind))[:-1]
        to_kind = np.add.reduceat(amounts.take(order, axis=1), starts, axis=1)
        from_kind, between = (np.add.reduceat(table[order], starts) for table in (amounts, to_kind))
        first, second = np.nonzero(between)
        widths = self._kind_widths(kinds[first], kinds[second])
        shares = np.zeros((*between.shape, self.lanes))
        shares[first, second] = np.divide(widths, widths.sum(axis=1, keepdims=True), out=widths)
        up, down = np.empty((2, len(nodes), self.lanes))
        for each, own in enumerate(np.split(order, starts[1:])):
            up[own], down[own] = to_kind[own] @ shares[each], from_kind[:, own].T @ shares[:, each]
        self.load_members(nodes - self.stage.first_lower, up, down, recorder)
        example = self._example[kinds]
        if self.above is not None:  # Kinds under the same switches go on together.
            one, pod = distinct_rows(self.stage.upper[example])
            upper, in_pod = self.stage.upper[example[one]], 1.0 * (pod == np.arange(len(one))[:, None])
            shares *= between[:, :, None]
            onward = in_pod @ np.tensordot(in_pod, shares, 1)
            self.above.spread(Transfers.of(Pairs.of(upper[:, None], upper, onward)), recorder)
        example = example + self.stage.first_lower
        return self.latency_s(example[first], example[second])

    def _onward(
        self, transfers: Transfers, shares: Floats, ingress: Ints, egress: Ints, place: Ints
    ) -> tuple[Transfers, Ints, Ints]:
        """Return the pieces that go on above, with the transfer and the lane of each."""
        index, lane = np.nonzero(((shares > 0) & (ingress != egress))[place])
        at = place[index], lane
        return transfers.split(index, shares[at]).between(ingress[at], egress[at]), index, lane

    def spread_then_pin(
        self, transfers: Transfers, hashes: Hashes, paths: int, recorder: LoadRecorder
    ) -> None:
        """Stripe over this level's lanes, and cut each stripe into `paths` pinned ones above it."""
        for part in slices(len(transfers), _PAIRS_AT_ONCE):
            shares, ingress, egress, place = self._shares(transfers[part])
            self._load_ends(transfers[part], shares, place, recorder)
            if self.above is not None:
                onward, index, lane = self._onward(transfers[part], shares, ingress, egress, place)
                onward = Transfers(onward.source, onward.target, onward.amount / paths, onward.flow)
                for path in range(paths):
                    self.above.pin(onward, rehash(hashes[part][index], lane * paths + path), recorder)

    def pin(self, transfers: Transfers, hashes: Hashes, recorder: LoadRecorder) -> None:
        for part in slices(len(transfers), _PAIRS_AT_ONCE):
            some, salted = transfers[part], rehash(hashes[part], self.first_up)
            shares, ingress, egress, place = self._shares(some)
            steps = np.cumsum(shares, axis=1)
            steps = steps / steps[:, -1:] + np.arange(len(steps))[:, None]
            lane = np.searchsorted(steps.ravel(), place + uniform(salted), side="right") - place * self.lanes
            for salt, (first, end) in enumerate(
                ((self.first_up, some.source), (self.first_down, some.target))
            ):
                bundle = first + self._nic_holders(end - self.stage.first_lower) * self.lanes + lane
                recorder.add(
                    self._resources.pick_link(bundle, uniform(rehash(salted, salt))), some.amount, some.flow
                )
            if self.above is not None:
                source, target = ingress[place, lane], egress[place, lane]
                self.above.pin(some.between(source, target), salted[source != target], recorder)

    def load_members(self, gpus: Ints, up: Floats, down: Floats, recorder: LoadRecorder) -> None:
        """Add summed loads, members x lanes, to the links of some lower nodes."""
        if self._is_behind_pcie:
            for links, amounts in zip(self._resources.pcie_links(gpus), (up, down), strict=True):
                recorder.add(links[:, None], amounts)
        is_contiguous = len(gpus) > _FEW_MEMBERS and not self._is_shared and bool((np.diff(gpus) == 1).all())
        for first, amounts in ((self.first_up, up), (self.first_down, down)):
            if is_contiguous and recorder.is_dense_with(len(gpus) * self.lanes):
                table = recorder.total[first : first + self.stage.upper.size].reshape(-1, self.lanes)
                table[gpus[0] : gpus[-1] + 1] += amounts
            else:
                recorder.add(self.bundles(first, gpus), amounts)

    def common_shares(self, group: Ints, gpus: Ints) -> Floats:
        """Return each member's lane shares when a whole group must use the lanes alike; 0 if none works."""
        weights = np.full((int(group.max()) + 1, self.lanes), np.inf)
        np.minimum.at(weights, group, self.up[gpus])
        weights = weights[group]
        return ratio(weights, weights.sum(axis=1, keepdims=True))
