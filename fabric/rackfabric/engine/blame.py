"""Split a job's time among the parts on its critical path, and estimate what faster parts would gain.

To find a gain, the job's tasks are replayed with new durations. Their algorithms and the competing traffic
stay as they were, so a gain is an estimate. Change the cluster and run again for the exact time.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import isclose
from typing import NamedTuple

from rackfabric.engine.planning.plan import Plan, PlannedPhase
from rackfabric.engine.task_graph import critical_path, replayed_ends_s
from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.tasks import Kernels, Work
from rackfabric.topology.wiring import TIERS

LIMITS = ("compute", "hbm", "network", "storage", "latency")
Seconds = dict[str, float]


class Blame(NamedTuple):
    """`split_s` adds up to the job's time. `gain_s` is what each part would save at twice its speed."""

    split_s: Seconds
    gain_s: Seconds

    @property
    def limited_by(self) -> str:
        network_s = sum(self.split_s.get(tier, 0.0) for tier in TIERS)
        return max(LIMITS, key=lambda limit: {**self.split_s, "network": network_s}.get(limit, 0.0))


def blame(run: JobRun, crowded_tier: Mapping[Work, str], with_gains: bool = True) -> Blame:
    """Explain a job. `crowded_tier` is where other traffic held back some of its transfers."""
    own = _TaskBlames(run, crowded_tier).blame(with_gains)
    if not (run.other_form and run.job.extrapolation):
        return own
    times = run.job.extrapolation.times
    other_form = _TaskBlames(run.other_form, crowded_tier).blame(with_gains)
    split_s, gain_s = (
        {part: _extrapolated_s(time_s, fewer.get(part, 0.0), times) for part, time_s in more.items()}
        for more, fewer in zip(own, other_form, strict=True)
    )
    scale = run.time_s / sum(split_s.values())
    return Blame({part: time_s * scale for part, time_s in split_s.items()}, gain_s)


def _extrapolated_s(more_s: float, fewer_s: float, times: float) -> float:
    """Extend a part's time to all rounds of micro-batches. It is 0 if that would change its sign."""
    whole_s = more_s + times * (more_s - fewer_s)
    return whole_s if whole_s * more_s > 0 else 0.0


class _TaskBlames:
    def __init__(self, run: JobRun, crowded_tier: Mapping[Work, str]) -> None:
        self._run, self._crowded_tier = run, crowded_tier
        self._alone: dict[Plan, list[tuple[PlannedPhase, str, Seconds]]] = {}
        self._as_planned: dict[Plan, Blame] = {}

    def blame(self, with_gains: bool) -> Blame:
        run, split_s = self._run, defaultdict[str, float](float)
        path = critical_path(run)
        blames = {n: self._explain(run.tasks[n]) for n in (range(len(run.tasks)) if with_gains else path)}
        for number in path:
            for part, time_s in blames[number].split_s.items():
                split_s[part] += time_s
        # The rest is launches and the latency of steps, and any wait for late ranks, routes or a repair.
        total_s = run.last_task_end_s - run.start_s
        split_s["latency"] += max(total_s - sum(split_s.values()), 0.0)
        kept_s = {
            part: split_s[part]
            for part in ("compute", "hbm", *TIERS, "storage", "latency")
            if split_s[part] > 1e-9 * total_s
        }
        if not with_gains:
            return Blame(kept_s, {})
        gaining = [tier for tier in TIERS if any(task.gain_s.get(tier) for task in blames.values())]
        parts = [*kept_s, *([*gaining, "network"] if kept_s.keys() & set(TIERS) else [])]
        gains_s = {}
        for part in dict.fromkeys(parts):
            ends_s = replayed_ends_s(run, [-task.gain_s.get(part, 0.0) for task in blames.values()])
            gains_s[part] = run.last_task_end_s - max(ends_s)
        return Blame(kept_s, gains_s)

    def _explain(self, run: TaskRun) -> Blame:
        work = run.task.work
        if isinstance(work, Kernels) and run.kernels:
            slowdown = run.time_s / run.kernels.time_s
            compute_s, hbm_s, launch_s = (
                slowdown * s for s in (run.kernels.compute_s, run.kernels.hbm_s, run.kernels.launch_s)
            )
            hbm_gain_s = min(hbm_s / 2, max(hbm_s - slowdown * work.time.hidden_compute_s, 0.0))
            return Blame(
                {"compute": compute_s, "hbm": hbm_s, "latency": launch_s},
                {"compute": compute_s / 2, "hbm": hbm_gain_s, "latency": launch_s / 2},
            )
        if plan := run.plan:
            if run.task.late_s or self._run.job.late_s or not isclose(run.time_s, plan.time_s, rel_tol=1e-10):
                return self._transfer(run, plan)
            if plan not in self._as_planned:  # Most of a model's transfers repeat, and are not held back.
                self._as_planned[plan] = self._transfer(run, plan)
            return self._as_planned[plan]
        time_s = getattr(work, "time_s", 0.0)
        return Blame({"compute": time_s}, {"compute": time_s / 2})

    def _transfer(self, run: TaskRun, plan: Plan) -> Blame:
        split_s, gain_s = defaultdict[str, float](float), defaultdict[str, float](float)
        crowded = None if run.ran_as_planned else self._crowded_tier.get(run.task.work)
        for time_s, (planned, tier, tier_s) in zip(run.moving_s, self._phases_alone(plan), strict=True):
            tier = crowded or tier
            split_s[tier] += time_s
            # `left` is the share of the time that remains at twice a tier's rate. It is a half, unless relays
            # balance the traffic over several tiers.
            balanced = {} if crowded else planned.load.left_if_doubled
            for faster, left in {tier: 0.5, **balanced}.items():
                # The phase speeds up only until a tier that is not balanced with this one limits it.
                held_s = [s for t, s in tier_s.items() if t != faster and not {t, faster} <= balanced.keys()]
                gain_s[faster] += max(time_s - max([left * time_s, *held_s]), 0.0)
            if tier in TIERS:
                gain_s["network"] += max(time_s - max(time_s / 2, tier_s.get("hbm", 0.0)), 0.0)
        gain_s["latency"] = (plan.launch_s + plan.latency_s) / 2
        return Blame(split_s, gain_s)

    def _phases_alone(self, plan: Plan) -> list[tuple[PlannedPhase, str, Seconds]]:
        """Return each phase that sends, its busiest tier, and how long it keeps each tier at work."""
        if plan not in self._alone:
            self._alone[plan] = []
            for phase in (phase for phase in plan.phases if phase.transfer_s):
                load, efficiency = phase.load, plan.mode.efficiency
                tier_s = {tier: s * plan.size_bytes for tier, s in load.tier_s(efficiency).items()}
                self._alone[plan].append((phase, load.busiest_tier(efficiency), tier_s))
        return self._alone[plan]
