"""The command lines that run nccl-tests and rccl-tests."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby

from rackfabric.topology.settings import Settings

# At this size the bandwidth has levelled off, and the buffers still fit every preset's HBM.
SIZE_BYTES = 4 * 2**30
# It starts a rank on the device that its first argument lists for it. The list repeats.
ON_DEVICE = (
    "devices=($1); shift; rank=${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}; "
    'NCCL_TESTS_DEVICE=${devices[rank % ${#devices[@]}]} exec "$@"'
)


def program_of(collective: str) -> str:
    joined = collective.replace("-", "" if collective in ("all-to-all", "send-recv") else "_")
    return f"{joined}_perf"


def arguments(size_bytes: int, split: int) -> list[str]:
    """With `-a 3`, a split run prints the time of its slowest group, and not the mean."""
    size = f"{size_bytes // 2**30}G" if size_bytes % 2**30 == 0 else str(size_bytes)
    return ["-b", size, "-e", size, "-g", "1", *(["-a", "3"] if split > 1 else [])]


def variables_of(settings: Settings) -> dict[str, str]:
    """Return the environment that makes the library run as the prediction assumes."""
    library, out = settings.library, settings.scale_out
    variables = {
        "NCCL_COLLNET_ENABLE": "1" if out and out.in_switch_reduction else "",
        "NCCL_ALGO": library.nccl_algo,
        "NCCL_PROTO": library.nccl_proto,
    }
    return {name: value for name, value in variables.items() if value}


def repeating(devices: Sequence[int]) -> list[int]:
    """Return the shortest start of a list that, when repeated, gives the list."""
    periods = (n for n in range(1, len(devices) + 1) if len(devices) % n == 0)
    return list(devices[: next(n for n in periods if devices[n:] == devices[:-n] or n == len(devices))])


def mpirun_command(
    collective: str,
    hosts: Sequence[str],
    devices: Sequence[int],
    variables: Mapping[str, str],
    *,
    split: int = 1,
    size_bytes: int = SIZE_BYTES,
    hostfile: str | None = None,
) -> str:
    """Return the command for one run, whose rank r is on `hosts[r]` and `devices[r]`."""
    slots = [(host, len(list(ranks))) for host, ranks in groupby(hosts)]
    is_by_host = len(dict(slots)) == len(slots) and len({count for _, count in slots}) == 1
    words = ["mpirun", "-np", str(len(hosts))]
    words += ["-N", str(slots[0][1])] if is_by_host else ["--map-by", "seq"]
    listed = (f"{host}:{count}" for host, count in slots) if is_by_host else hosts
    words += ["--hostfile", hostfile] if hostfile else ["-H", ",".join(listed)]
    exported = {**variables, **({"NCCL_TESTS_SPLIT": f"MOD {split}"} if split > 1 else {})}
    period, wrapper = repeating(devices), []
    if not (is_by_host and period == list(range(slots[0][1]))):
        if len(period) == 1:
            exported["NCCL_TESTS_DEVICE"] = str(period[0])
        else:
            wrapper = ["bash", "-c", ON_DEVICE, "rank", " ".join(map(str, period))]
    exports = "".join(f" -x {name}={shlex.quote(value)}" for name, value in exported.items())
    program = [*wrapper, program_of(collective), *arguments(size_bytes, split)]
    return f"{shlex.join(words)}{exports} {shlex.join(program)}"
