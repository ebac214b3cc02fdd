"""The ways in which one collective can run, before any is timed."""

from math import ceil
from typing import NamedTuple

from rackfabric.topology.cluster import Cluster

BULK, LL128, LOW_LATENCY = "bulk", "LL128", "low-latency"
REDUCING_EVERYWHERE = ("all-reduce", "barrier")
IN_NETWORK = "switches on rails"


class Form(NamedTuple):
    """One form of an algorithm on some ranks in `domains` domains, of which at most `near` share one."""

    collective: str  # "traffic" for listed transfers
    algorithm: str
    variant: str = ""
    ranks: int = 1
    near: int = 1
    domains: int = 1
    label: str = ""  # the name of a user's own algorithm

    @property
    def crosses(self) -> bool:
        return self.ranks > self.near

    @property
    def nccl_name(self) -> str | None:
        """Its name in NCCL_ALGO, if it has one."""
        if self.variant == IN_NETWORK:
            return "collnetdirect"
        if self.algorithm == "in-switch":
            return "nvlstree" if self.crosses else "nvls"
        return (
            "pat" if self.variant == "PAT" else self.algorithm if self.algorithm in ("ring", "tree") else None
        )


def nics_of(cluster: Cluster, form: Form) -> tuple[int, float]:
    """Return how many NICs the ranks of one domain have, and the raw rate of each."""
    out = cluster.settings.scale_out
    return (ceil(form.near / out.gpus_per_nic) * out.nics_per_gpu, out.nic_rate) if out else (0, 0.0)
