"""Traces of a cluster's jobs: Slurm's accounting, the Standard Workload Format, and tables."""

from pathlib import Path

from rackfabric.base.files.shipped import resolve
from rackfabric.base.files.text import read_text
from rackfabric.formats.jobs.sacct import read_sacct
from rackfabric.formats.jobs.swf import read_swf
from rackfabric.formats.jobs.table import read_job_table
from rackfabric.formats.jobs.trace import JobMix, JobTrace


def read_jobs(
    name: str | Path, base: Path | None = None, time_format: str | None = None
) -> JobTrace | JobMix:
    """Return the jobs in a file, whose path is relative to `base`. The content tells the format."""
    path = resolve(name, base)
    text = read_text(path)
    return (
        read_sacct(text, path, time_format)
        or read_swf(text, path, time_format)
        or read_job_table(text, path, time_format)
    )
