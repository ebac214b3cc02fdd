"""What the collective library adds to the wires: launch cost, step latencies and lost bandwidth."""

from dataclasses import dataclass
from math import sqrt

from rackfabric.collectives.schedule import Phase
from rackfabric.engine.load import Efficiency, Load
from rackfabric.topology.cluster import Cluster


@dataclass(frozen=True)
class Mode:
    """One way in which the library can run an algorithm. The planner takes the fastest."""

    protocol: str
    efficiency: Efficiency = Efficiency()  # noqa: RUF009 - an immutable tuple
    launch_s: float = 0.0
    step_s: tuple[float, float] = (0.0, 0.0)  # inside a domain, and across
    message_s: tuple[float, float] = (0.0, 0.0)
    counts_wires: bool = True


def modes(cluster: Cluster, collective: str, algorithm: str) -> list[Mode]:
    """Return the ways to run an algorithm. `collective` is "traffic" for listed transfers."""
    if cluster.ideal:
        return [Mode("ideal", counts_wires=False)]
    settings, library = cluster.settings, cluster.settings.library
    up = settings.scale_up.efficiency * (library.in_switch_efficiency if algorithm == "in-switch" else 1)
    out = settings.scale_out.efficiency if settings.scale_out else 1.0
    return [
        Mode(
            "bulk",
            Efficiency(up, out),
            library.launch,
            (library.scale_up_step, library.scale_out_step),
            (library.scale_up_message, library.scale_out_message),
        )
    ]


def software_latency_s(mode: Mode, phase: Phase) -> float:
    """Return the part of a phase's latency that is known without routing it."""
    return (
        phase.steps.inside * mode.step_s[0]
        + phase.steps.across * mode.step_s[1]
        + phase.messages.inside * mode.message_s[0]
        + phase.messages.across * mode.message_s[1]
    )


def latency_s(mode: Mode, load: Load, size_bytes: float) -> float:
    """Return the time that a phase takes beyond moving its bytes. It is never below the software's."""
    steps = load.phase.steps
    inside_s, across_s = (load.wire_latency_s * mode.counts_wires).tolist()
    if not steps.across:
        inside_s = max(inside_s, across_s)  # a hop that fell back to scale-out
    total_s = software_latency_s(mode, load.phase) + steps.inside * inside_s + steps.across * across_s
    if not load.phase.pipelined:
        return total_s
    chunk_s = mode.step_s[1] + across_s if steps.across else mode.step_s[0] + inside_s
    unhidden_s = size_bytes * (load.unpipelined_s(mode.efficiency) - load.paced_s(mode.efficiency))
    return total_s + _fill_s(unhidden_s, chunk_s)


def _fill_s(unhidden_s: float, chunk_s: float) -> float:
    """Return the time to fill a pipeline that is cut into the best number of chunks.

    k chunks leave 1/k of the stages' extra time exposed, and each chunk after the first costs a step.
    """
    if unhidden_s <= 0 or chunk_s <= 0:
        return 0.0
    chunks = max(sqrt(unhidden_s / chunk_s), 1.0)
    return unhidden_s / chunks + (chunks - 1) * chunk_s
