"""`write_report` has moved."""

from rackfabric.studies.run import write_report as write_report
