"""Short ways for the tests to read a log."""

from rackfabric.base.errors import InputError
from rackfabric.formats.logs import log_text, parse_log


def parsed(text):
    return parse_log(text, "a.log", collective=None, ranks=None, nodes=None)


def read_log(path, collective=None, ranks=None, nodes=None):
    """Return a log's sweeps. If all its runs failed, raise the first one's reason."""
    contents = parse_log(log_text(path), path, collective=collective, ranks=ranks, nodes=nodes)
    if not contents.sweeps:
        raise InputError(f"{contents.failed[0].source}: the run {contents.failed[0].reason}.")
    return contents.sweeps
