"""Logs in the form that nccl-tests prints, with times that a test chooses."""

import rackfabric
from rackfabric.collectives.catalog import bus_factor

SIZES = [2**power for power in range(10, 34, 2)]


def write_log(path, collective, ranks, nodes, times_s, sizes=SIZES, gpu="NVIDIA H100 80GB HBM3"):
    program = {"all-to-all": "alltoall", "send-recv": "sendrecv"}.get(
        collective, collective.replace("-", "_")
    )
    lines = [f"# Collective test starting: {program}_perf", "# Using devices"]
    for rank in range(ranks):
        host, device = divmod(rank, ranks // nodes)
        lines.append(
            f"#  Rank {rank} Group 0 Pid {rank + 7} on host{host} device {device} [0x1{device}] {gpu}"
        )
    lines.append("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    lines.append("# (B) (elements) (us) (GB/s) (GB/s) (us) (GB/s) (GB/s)")
    pieces = ranks if collective in ("all-gather", "reduce-scatter", "all-to-all", "gather", "scatter") else 1
    for size, time_s in zip(sizes, times_s, strict=True):
        algbw = size / time_s / 1e9
        half = f"{time_s * 1e6:.2f} {algbw:.2f} {algbw * bus_factor(collective, ranks):.2f} 0"
        redop = "sum" if "reduce" in collective else "none"
        lines.append(f"{size} {size // 4 // pieces} float {redop} -1 {half} {half}")
    path.write_text("\n".join(lines) + "\n")
    return path


def simulated_s(topology, collective, racks, ranks, settings=None, sizes=SIZES):
    cluster = rackfabric.load_cluster(topology, racks, settings=settings)
    return [result.time_s for result in rackfabric.bench(cluster, collective, sizes, ranks=ranks)]
