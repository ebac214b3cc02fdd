"""Transfers that a GPU kernel starts itself."""

from rackfabric.workloads.tasks import Exchange


class PostedExchange(Exchange):
    """An exchange whose kernel addresses all peers at once, as expert-parallel libraries do.

    It does not pay the collective library's cost for each further peer.
    """
