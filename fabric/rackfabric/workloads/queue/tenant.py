"""One job of a queue as it runs: its work, its checkpoints, and what became of its time."""

from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

from rackfabric.jobs.allocator import GpuSet
from rackfabric.workloads.queue.scheduler import Request


class Checkpointing(NamedTuple):
    """The time of work between checkpoints, the time to write one, and the time to restart from one.

    A checkpoint that overlaps the work takes no `write_s`, but is whole only `lag_s` later.
    """

    interval_s: float
    write_s: float
    restart_s: float
    lag_s: float = 0.0


NO_CHECKPOINTS = Checkpointing(inf, 0.0, 0.0)


class TimeShares(NamedTuple):
    """Time by its use. Work that was kept is `useful`, as long as it would take alone and well placed."""

    useful: float
    slowed: float
    checkpoints: float
    lost: float
    restarting: float
    waiting: float


@dataclass(slots=True, eq=False)
class Tenant(Request):
    """A job with `duration_s` of work. Each second of work takes `slowdown` seconds where it now runs.

    `slowdown_alone` is the same without its neighbours. `spans_s` has the length of each stretch of work and
    checkpoints that a failure ended.
    """

    submit_s: float
    duration_s: float
    checkpointing: Checkpointing = NO_CHECKPOINTS
    held: GpuSet = 0
    racks: int = 0
    start_s: float | None = None
    end_s: float = inf  # as expected, while it runs
    slowdown: float = 1.0
    slowdown_alone: float = 1.0
    interruptions: int = 0
    spans_s: list[float] = field(default_factory=list)

    # Seconds of work, as `duration_s` counts them: done, safe in a checkpoint, and lost to failures.
    done_s: float = 0.0
    saved_s: float = 0.0
    lost_work_s: float = 0.0

    # Seconds on the clock.
    working_s: float = 0.0
    working_alone_s: float = 0.0  # what `working_s` would be without neighbours
    unsaved_working_s: float = 0.0
    lost_s: float = 0.0
    writing_s: float = 0.0
    restarting_s: float = 0.0
    stalled_s: float = 0.0
    span_s: float = 0.0  # of work and checkpoints since it last started

    counted_until_s: float = 0.0
    restart_left_s: float = 0.0
    stall_left_s: float = 0.0

    def advance(self, now_s: float) -> None:
        """Count the time since the last call, during which the job ran at one pace."""
        passed_s, self.counted_until_s = now_s - self.counted_until_s, now_s
        if self.restart_left_s or self.stall_left_s:
            restart_s = min(passed_s, self.restart_left_s)
            stall_s = min(passed_s - restart_s, self.stall_left_s)
            self.restart_left_s -= restart_s
            self.restarting_s += restart_s
            self.stall_left_s -= stall_s
            self.stalled_s += stall_s
            passed_s -= restart_s + stall_s
        interval_s, write_s, _, _ = self.checkpointing
        worked_s, before_s = passed_s, self.span_s % (interval_s + write_s)
        written, after_s = divmod(before_s + passed_s, interval_s + write_s)
        if written or after_s > interval_s:
            worked_s = written * interval_s + min(after_s, interval_s) - min(before_s, interval_s)
        self.span_s += passed_s
        self.writing_s += passed_s - worked_s
        self.working_s += worked_s
        self.working_alone_s += worked_s * self.slowdown_alone / self.slowdown
        self.done_s += worked_s / self.slowdown
        self.unsaved_working_s += worked_s
        if written:
            self.unsaved_working_s = min(after_s, interval_s)
            self.saved_s = self.done_s - self.unsaved_working_s / self.slowdown

    def time_left_s(self) -> float:
        """Return the time until its end, if nothing changes. It writes no checkpoint at its end."""
        left_s = max(self.duration_s - self.done_s, 0.0) * self.slowdown
        interval_s, write_s, _, _ = self.checkpointing
        before_s = self.span_s % (interval_s + write_s)
        if interval_s < before_s + left_s < inf and left_s:
            work_s = min(before_s, interval_s) + left_s
            left_s = work_s + (ceil(work_s / interval_s) - 1) * write_s - before_s
        return self.restart_left_s + self.stall_left_s + left_s

    def interrupt(self) -> None:
        """Go back to the last whole checkpoint."""
        interval_s, _, restart_s, lag_s = self.checkpointing
        if self.span_s >= interval_s and self.span_s % interval_s < lag_s:
            self.saved_s = max(self.saved_s - interval_s / self.slowdown, 0.0)
            self.unsaved_working_s += interval_s
        self.interruptions += 1
        self.spans_s.append(self.span_s)
        self.lost_work_s += self.done_s - self.saved_s
        self.lost_s += self.unsaved_working_s
        self.done_s, self.restart_left_s = self.saved_s, restart_s
        self.unsaved_working_s = self.span_s = self.stall_left_s = 0.0

    @property
    def held_s(self) -> float:
        return self.working_s + self.writing_s + self.restarting_s + self.stalled_s

    def times_s(self, until_s: float) -> TimeShares:
        """Return what became of the time from its submission until `until_s`."""
        slowed_s = self.working_s - self.lost_s - self.done_s + self.stalled_s
        waiting_s = max(until_s - self.submit_s - self.held_s, 0.0)
        return TimeShares(self.done_s, slowed_s, self.writing_s, self.lost_s, self.restarting_s, waiting_s)
