"""The output of nccl-tests and rccl-tests, printed or as CSV or JSON, read into sweeps."""

from rackfabric.formats.logs.sweeps import Sweep, read_log

__all__ = ["Sweep", "read_log"]
