from rackfabric.formats.flows import parse_flows as parse_connections
from rackfabric.formats.traffic.htsim import connections_text

__all__ = ["connections_text", "parse_connections"]


def is_connection_matrix(text: str) -> bool:
    return False
