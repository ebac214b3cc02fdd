"""Which forms and protocols a library may take. Tuned software has all, and takes the fastest."""

from collections.abc import Sequence

from rackfabric.base.errors import InputError
from rackfabric.jobs.tasks import Collective
from rackfabric.library import nccl
from rackfabric.library.forms import BULK, IN_NETWORK, LL128, LOW_LATENCY, REDUCING_EVERYWHERE, Form
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.library import NCCL_ALGORITHMS, NCCL_PROTOCOLS, allowed_by
from rackfabric.topology.wiring import Mesh

_IN_PIECES = ("all-gather", "reduce-scatter")
_FROM_OR_TO_A_ROOT = ("broadcast", "reduce")
_NCCL_PROTOCOL = {LOW_LATENCY: "ll", LL128: "ll128", BULK: "simple"}
_MOST_RANKS_GATHERED_IN_SWITCH = 32
_MOST_RANKS_A_DOMAIN_IN_NETWORK = 8  # unless the domain's own switches reduce too
# RCCL's hierarchical all-gather: from so many domains, up to so many bytes.
_HIERARCHICAL_LIMITS = ((32, 128 * 2**20), (16, 64 * 2**20), (8, 32 * 2**20))
_MOST_DOMAINS_GATHERED_BY_SENDS = 16
_LARGEST_CUSTOM_ALL_REDUCE_BYTES = 8 * 2**20  # vLLM's and SGLang's default

Way = tuple[Form, str]  # a form, and a protocol


def is_today(cluster: Cluster) -> bool:
    """Tell whether today's library sets limits. An ideal cluster has no library."""
    return cluster.settings.software == "today" and not cluster.ideal


def is_offered(cluster: Cluster, form: Form) -> bool:
    """Tell whether the cluster's library has this form at any size. `auto` cannot take one that it lacks."""
    if not is_today(cluster) or form.algorithm == "ring":
        return True
    is_rccl = cluster.settings.library.algorithms == "rccl"
    if form.collective in REDUCING_EVERYWHERE and form.crosses:
        if form.variant == IN_NETWORK:
            return form.algorithm == "in-switch" or form.near <= _MOST_RANKS_A_DOMAIN_IN_NETWORK
        return form.algorithm == "tree" or (form.algorithm, form.variant) == ("in-switch", "tree on rails")
    if form.collective in _IN_PIECES and form.crosses:
        on_rails = "direct" if form.domains <= _MOST_DOMAINS_GATHERED_BY_SENDS else "ring"
        hierarchical = ("all-gather", "hierarchical", f"{on_rails} on rails")
        return form[:3] == hierarchical if is_rccl else form.variant == "PAT"
    if form.collective in (*REDUCING_EVERYWHERE, *_IN_PIECES):
        too_many = form.collective in _IN_PIECES and form.ranks > _MOST_RANKS_GATHERED_IN_SWITCH
        return form.algorithm == "direct" if is_rccl else form.algorithm == "in-switch" and not too_many
    return form.algorithm == "direct" and form.collective not in _FROM_OR_TO_A_ROOT


def engine_has_its_own(work: Collective) -> bool:
    """Tell whether an inference engine may do this with its own direct kernel, inside one domain."""
    is_small = work.size_bytes <= _LARGEST_CUSTOM_ALL_REDUCE_BYTES
    return work.in_graph and is_small and (work.name, work.algorithm) == ("all-reduce", "auto")


def chosen(cluster: Cluster, ways: Sequence[Way], size_bytes: float, is_named: bool = False) -> list[Way]:
    """Return the `ways` of which the library takes the fastest. `is_named` if the user chose the form."""
    if not is_today(cluster) or not any(form.nccl_name for form, _ in ways):
        return list(ways)
    ways = _not_barred(cluster, ways, is_named)
    if not is_named:
        limited = {form: _size_limit(cluster, form) for form, _ in ways}
        # RCCL's fixed limits come before its tuner.
        fixed = [way for way in ways if size_bytes <= (limited[way[0]] or -1)]
        ways = fixed or [way for way in ways if limited[way[0]] is None] or ways
    tuned = all(
        form.crosses and form.nccl_name and form.collective not in _FROM_OR_TO_A_ROOT for form, _ in ways
    )
    if not tuned or cluster.settings.library.tuner == "none":
        return list(ways)
    return [min(ways, key=lambda way: nccl.estimate_s(cluster, way[0], way[1], size_bytes))]


def _not_barred(cluster: Cluster, ways: Sequence[Way], is_named: bool) -> list[Way]:
    """Apply NCCL_ALGO and NCCL_PROTO. As in NCCL, the call fails if they leave nothing."""
    library, collective = cluster.settings.library, ways[0][0].collective.replace("barrier", "all-reduce")
    algorithms = allowed_by(library.nccl_algo, collective, NCCL_ALGORITHMS)
    protocols = allowed_by(library.nccl_proto, collective, NCCL_PROTOCOLS)
    if "collnetchain" in algorithms:
        algorithms |= {"collnetdirect"}
    left = [
        (form, protocol)
        for form, protocol in ways
        if (is_named or form.nccl_name in algorithms or (form.nccl_name is None and "ring" in algorithms))
        and _NCCL_PROTOCOL[protocol] in protocols
    ]
    if not left:
        raise InputError(
            f"library.nccl_algo = {library.nccl_algo!r} and library.nccl_proto = {library.nccl_proto!r} "
            f"leave no way to run this {collective}. Allow ring and simple for it."
        )
    return left


def _size_limit(cluster: Cluster, form: Form) -> float | None:
    """Return the size up to which RCCL takes a form, 0 if it never does here, or None if it has no limit."""
    library, rack = cluster.settings.library, cluster.settings.rack
    if form.variant == IN_NETWORK:
        return None
    if form.algorithm == "hierarchical":
        return next((size for domains, size in _HIERARCHICAL_LIMITS if form.domains >= domains), 0)
    limit: float | None = getattr(library, f"direct_{form.collective.replace('-', '_')}_limit", None)
    if form.algorithm != "direct" or limit is None:
        return None
    # On a mesh the direct kernels need all of the server's GPUs.
    return 0 if isinstance(cluster.wiring.scale_up, Mesh) and rack and form.ranks < rack.gpus else limit
