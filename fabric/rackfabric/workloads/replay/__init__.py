"""A recorded job as a workload."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, Unpack

from rackfabric.base.errors import InputError
from rackfabric.base.options import checked, takes_options
from rackfabric.formats.traces import read_recording
from rackfabric.formats.traces.recording import Recording
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.workloads.options import ReplayOptions
from rackfabric.workloads.replay.result import replay_result
from rackfabric.workloads.replay.tasks import ReplayTasks


@takes_options
class Replay:
    """A recorded job, as the `workload` of a `Job`. It takes the first of the job's GPUs.

    Parameters
    ----------
    trace
        A PyTorch profiler trace or a Chakra trace, gzipped or not, or a folder with one for each rank.
    **options
        Those of `replay`.

    Examples
    --------
    >>> from rackfabric import Job
    >>> job = Job("recorded", workload=Replay("traces/", compute_scale=0.5))  # doctest: +SKIP
    """

    kind: ClassVar[str] = "replay"

    def __init__(self, trace: str | Path | Recording, **options: Unpack[ReplayOptions]) -> None:
        self._options = checked(ReplayOptions, options)
        self._recording = trace if isinstance(trace, Recording) else read_recording(trace)
        in_trace, given = self._recording.ranks, self._options["recorded_ranks"]
        if in_trace and given not in (None, in_trace):
            raise InputError(f"recorded_ranks is {given:,}, and the trace is of {in_trace:,}. Leave it out.")
        self._recorded_ranks = in_trace or given or 0
        self.ranks = self._recorded_ranks * self._options["replicas"]  # 0 if the trace does not tell

    def group_sizes(self, ranks: int) -> Sequence[int]:
        return (self._recorded_ranks or 1,)

    def placed_on(self, site: JobSite) -> PlacedJob:
        replicas = self._options["replicas"]
        ranks = self._recorded_ranks or max(len(site.gpus) // replicas, 1)
        if ranks * replicas > len(site.gpus):
            raise InputError(
                f"the trace takes {ranks * replicas:,} GPUs, and there are {len(site.gpus):,}. Add GPUs."
            )
        replayed = ReplayTasks(self._recording.traces, ranks, self._options)
        warnings = self._warnings(ranks, replayed)
        summarize = partial(replay_result, self._recording, self._options, replayed, site.cluster, warnings)
        return PlacedJob("", site.gpus[: ranks * replicas], replayed.tasks, summarize=summarize)

    def _warnings(self, ranks: int, replayed: ReplayTasks) -> list[str]:
        warnings = [f"{count:,} {what}." for what, count in replayed.unread.items()] + replayed.notes
        if not self._recorded_ranks:
            warnings.append(
                f"The trace does not tell its job's size, so {ranks:,} ranks are taken. Give recorded_ranks."
            )
        if (untraced := ranks - len(self._recording.traces)) > 0:
            warnings.append(
                f"{untraced:,} of the {ranks:,} ranks have no trace. Waits for them are taken from the "
                "recording, and cannot be told from a slow network there."
            )
        if self._options["replicas"] > 1 and self._options["join_replicas"]:
            warnings.append(
                "The outermost groups are taken to be data-parallel, and take in all the replicas."
            )
        return warnings
