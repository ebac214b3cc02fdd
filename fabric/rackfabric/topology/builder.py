"""Put a cluster's `Wiring` together, a whole tier of nodes and cables at a time."""

from dataclasses import dataclass, field

import numpy as np

from rackfabric.base.arrays import SLICE_LENGTH, Floats, Ints, RunLengthArray, distinct_pairs, expand
from rackfabric.topology.wiring import NIC, Bundles, Links, Nodes, Stage


@dataclass
class WiringBuilder:
    """Collects nodes and cables, a whole tier at a time."""

    nodes: list[Nodes] = field(default_factory=list)
    _bundles: list[Bundles] = field(default_factory=list)
    _links: list[tuple[RunLengthArray, Ints | range, Ints]] = field(default_factory=list)
    bundle_count: int = 0
    link_count: int = 0

    def add_nodes(self, role: str, owner: str, counts: Ints) -> int:
        """Add `counts[k]` nodes to each owner k, and return the first one's number."""
        first = sum(map(len, self.nodes))
        self.nodes.append(Nodes(role, first, owner, *expand(counts)))
        return first

    def add_stage(
        self,
        tier: int,
        first_lower: int,
        upper: Ints,
        cables: Ints,
        rate_bytes_per_s: Floats | float,
        latency_s: float,
    ) -> Stage:
        """Join lower node `first_lower + i` to `upper[i, j]` with `cables[i, j]` duplex cables.

        `rate_bytes_per_s` is one rate for every cable, or an array with one for each.
        """
        stage = Stage(tier, first_lower, upper, self.bundle_count, latency_s)
        rows, lanes = upper.shape
        cables = np.broadcast_to(cables, upper.shape)
        if isinstance(rate_bytes_per_s, np.ndarray):  # These are single adapters, some of which are missing.
            port = np.nonzero(cables)[1].astype(np.int32)
        elif tier == NIC:
            # Consecutive ports go to consecutive planes, so that one NIC reaches as many as it can.
            lane, nth = expand(cables[0])
            port = np.tile((nth * lanes + lane).astype(np.int32), np.count_nonzero(cables[:, 0]))
        elif np.ptp(ports := cables.sum(axis=1)) == 0:
            port = np.tile(np.arange(ports[0], dtype=np.int32), rows)
        else:
            port = expand(ports)[1]
        lower = np.repeat(np.arange(first_lower, first_lower + rows, dtype=np.int32), lanes)
        if isinstance(rate_bytes_per_s, np.ndarray):
            rates = RunLengthArray.of(rate_bytes_per_s)
        else:
            rates = RunLengthArray.constant(rate_bytes_per_s, len(port))
        count, latencies_s = cables.ravel(), RunLengthArray.constant(latency_s, upper.size)
        # To save memory, constants stay broadcast views and both directions share arrays until `finish`.
        tiers = np.broadcast_to(np.int8(tier), upper.size)
        up, down = (range(self.link_count + n, self.link_count + n + len(port)) for n in (0, len(port)))
        self._add(Bundles(lower, upper.ravel(), tiers, latencies_s, count), rates, down, port)
        no_port = np.broadcast_to(-1, len(port))  # A cable is named after its lower end.
        self._add(Bundles(upper.ravel(), lower, tiers, latencies_s, count), rates, up, no_port)
        return stage

    def add_links(
        self, source: Ints, target: Ints, tier: Ints | int, bytes_per_s: Floats | float, latency_s: Floats
    ) -> int:
        """Add directed links in any order, and return the number of bundles that they form.

        Parallel links keep their order, and take the longest of their latencies.
        """
        starts, ends, bundle = distinct_pairs(source, target)
        tiers, latencies_s = np.empty(len(starts), np.int8), np.zeros(len(starts))
        tiers[bundle] = tier
        np.maximum.at(latencies_s, bundle, latency_s)
        bundles = Bundles(starts, ends, tiers, RunLengthArray.of(latencies_s), np.bincount(bundle))
        self.add_bundles(
            bundles, np.broadcast_to(bytes_per_s, len(bundle))[np.argsort(bundle, kind="stable")]
        )
        return len(starts)

    def add_bundles(self, bundles: Bundles, rate_bytes_per_s: Floats) -> None:
        """Add bundles sorted by source. A link's reverse is at the same index in the opposite bundle."""
        bundle, nth = expand(bundles.link_count)
        source, target = bundles.source[bundle], bundles.target[bundle]
        pair = distinct_pairs(np.minimum(source, target), np.maximum(source, target))[2]
        cable = distinct_pairs(pair, nth)[2]
        link = np.arange(len(bundle))
        sum_of_both = np.bincount(cable, weights=link).astype(np.int64)[cable]
        reverse = self.link_count + np.where(np.bincount(cable)[cable] == 2, sum_of_both - link, link)
        port = link - np.searchsorted(source, source)
        self._add(bundles, RunLengthArray.of(rate_bytes_per_s), reverse, port)

    def _add(
        self, bundles: Bundles, rate_bytes_per_s: RunLengthArray, reverse: Ints | range, port: Ints
    ) -> None:
        self._bundles.append(bundles)
        self._links.append((rate_bytes_per_s, reverse, port))
        self.bundle_count += len(bundles.source)
        self.link_count += len(port)

    def finish(self) -> tuple[tuple[Nodes, ...], Bundles, Links]:
        """Join the tiers into whole arrays. They are filled piece by piece, to keep the peak memory low."""
        added, (rates, reverses, ports) = self._bundles, zip(*self._links, strict=True)
        bundles = Bundles(
            np.concatenate([part.source for part in added], dtype=np.int32),
            np.concatenate([part.target for part in added], dtype=np.int32),
            np.concatenate([part.tier for part in added], dtype=np.int8),
            RunLengthArray.joined([part.latency_s for part in added]),
            np.concatenate([part.link_count for part in added], dtype=np.int32),
        )
        bundle, reverse, first = np.empty(self.link_count, np.int32), np.empty(self.link_count, np.int32), 0
        for own in reverses:
            listed = np.arange(own.start, own.stop, dtype=np.int32) if isinstance(own, range) else own
            reverse[first : (first := first + len(own))] = listed
        first = 0
        for start in range(0, self.bundle_count, SLICE_LENGTH):
            counts = bundles.link_count[start : start + SLICE_LENGTH]
            numbers = np.repeat(np.arange(start, start + len(counts), dtype=np.int32), counts)
            bundle[first : (first := first + len(numbers))] = numbers
        fits_16_bits = all(own.max(initial=0) < 2**15 for own in ports)
        port: Ints = np.concatenate(ports, dtype="i2" if fits_16_bits else "i4")
        links = Links(bundle, RunLengthArray.joined(rates), reverse, port)
        return tuple(self.nodes), bundles, links
