"""RCCL, AMD's fork of NCCL. It adds direct kernels and a hierarchical all-gather, each up to a fixed size."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import ClassVar

from rackfabric.library.backends.nccl import Nccl
from rackfabric.library.interface import IN_NETWORK, Form, Way
from rackfabric.topology.wiring import Mesh

# The hierarchical all-gather: the fewest domains, and the most bytes on that many.
_HIERARCHICAL_LIMITS = ((32, 128 * 2**20), (16, 64 * 2**20), (8, 32 * 2**20))
_MOST_DOMAINS_GATHERED_DIRECTLY = 16  # Beyond this, the hierarchical all-gather has a ring on each rail.
_TREE_BYTES_PER_RANK = 2**20  # Up to this, AMD's sweeps in one switched domain favour the tree.
_RANKS_DIVISOR = 8  # The all-gather that sends to every peer needs a multiple of so many ranks.
_DIRECT_LIMITS = {
    "all-reduce": "direct_all_reduce_limit",
    "all-gather": "direct_all_gather_limit",
    "reduce-scatter": "direct_reduce_scatter_limit",
}


class Rccl(Nccl):
    """NCCL without NVLS inside a domain and without PAT, but with kernels of its own for small sizes."""

    # The direct kernels do not take grouped calls.
    GROUPED_CALL_SETTINGS: ClassVar[Mapping[str, float]] = {
        f"library.{limit}": 0 for limit in _DIRECT_LIMITS.values()
    }

    def offers_in_one_domain(self, form: Form) -> bool:
        return form.algorithm == "direct"

    def offers_gather_between_domains(self, form: Form) -> bool:
        on_rails = "direct" if form.domains <= _MOST_DOMAINS_GATHERED_DIRECTLY else "ring"
        is_hierarchical = (form.algorithm, form.variant) == ("hierarchical", f"{on_rails} on rails")
        is_direct = form.algorithm == "direct" and form.ranks % _RANKS_DIVISOR == 0
        return form.collective == "all-gather" and (is_hierarchical or is_direct)

    def schedule_options(self, form: Form) -> dict[str, bool]:
        return super().schedule_options(form) | {"pat": False}

    def apply_size_limits(self, ways: Sequence[Way], size_bytes: float) -> Sequence[Way]:
        """Take a kernel of RCCL's own whenever the size is within its limit, and otherwise never."""
        limits = [(way, self._limit_bytes(way.form)) for way in ways]
        within_limit = [way for way, limit_bytes in limits if limit_bytes and size_bytes <= limit_bytes]
        rest = [way for way, limit_bytes in limits if limit_bytes is None] or ways
        is_switched = not isinstance(self.cluster.wiring.scale_up, Mesh)
        if is_switched and size_bytes <= _TREE_BYTES_PER_RANK * ways[0].form.ranks:
            return within_limit or rest
        return within_limit or super().apply_size_limits(rest, size_bytes)

    def _limit_bytes(self, form: Form) -> float | None:
        """Return the size up to which RCCL takes a form, 0 if it never does here, or None for no limit."""
        if form.algorithm == "hierarchical" and form.variant != IN_NETWORK:
            return next((size for domains, size in _HIERARCHICAL_LIMITS if form.domains >= domains), 0)
        if form.algorithm != "direct" or form.collective not in _DIRECT_LIMITS:
            return None
        settings, per_rank_bytes = self.settings, self.settings.direct_reduce_scatter_limit_per_rank
        if form.crosses:
            in_all_bytes = (settings.network_all_gather_limit_per_domain or 0) * form.domains
            has_hierarchy = form.domains >= _HIERARCHICAL_LIMITS[-1][0]
            return 0 if has_hierarchy else max(settings.network_all_gather_limit or 0, in_all_bytes)
        limit_bytes: float | None = getattr(settings, _DIRECT_LIMITS[form.collective])
        if per_rank_bytes and form.collective == "reduce-scatter":
            limit_bytes = min(inf if limit_bytes is None else limit_bytes, per_rank_bytes * form.ranks)
        rack = self.cluster.settings.rack
        is_part_of_mesh = isinstance(self.cluster.wiring.scale_up, Mesh) and rack and form.ranks < rack.gpus
        if limit_bytes is not None and is_part_of_mesh:
            return 0  # On a mesh, the direct kernels need all of the server's GPUs.
        return limit_bytes


LIBRARY = Rccl
