"""What can slow a whole cluster: the figures that each cause leaves, and the command that confirms it.

The ranges are judgements from public reports of sick clusters, and overlap: figures seldom single one out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rackfabric.calibration.tiers import ON_NICS, ON_SCALE_UP
from rackfabric.diagnosis.peers import Peers
from rackfabric.formats.logs import causes
from rackfabric.topology.settings import Settings

_MOST_TCP_BYTES_PER_S = 6e9  # of a host
_NIC_GBPS = (25, 50, 100, 200, 400, 800)
_NEAR = 0.12
_SPEEDS = "ibv_devinfo -v | grep -E 'hca_id|state|active_(width|speed)'"


class KnownCause(NamedTuple):
    """`command` is run on one of the hosts. With `is_rerun`, it filters the test's own debug output."""

    cause: str
    command: str
    is_rerun: bool = False


_TCP = KnownCause(causes.TCP, "grep 'Using network'", True)
_NO_GPU_DIRECT = KnownCause(causes.NO_GPU_DIRECT, "grep -c GDRDMA", True)
_NO_PEER_TO_PEER = KnownCause(causes.NO_PEER_TO_PEER, "grep -c 'via P2P'", True)
_ACS = KnownCause(
    "ACS, the IOMMU or a virtual machine sends GPUDirect through the CPU",
    "sudo lspci -vvv | grep -c 'ACSCtl:.*SrcValid+'; cat /proc/cmdline",
)
_PCIE = KnownCause(
    "the PCIe path between a GPU and its NIC is slow, perhaps only both ways at once",
    "sudo lspci -vv | grep 'LnkSta:.*downgraded'; "
    "ib_write_bw -b --use_cuda=0 & sleep 2; ib_write_bw -b --use_cuda=0 localhost",
)
_CONNECTIONS = KnownCause(
    "too few connections to fill a NIC", "env | grep -E 'NCCL_(IB_QPS|MAX_NCHANNELS|NCHANNELS)'"
)


def fitting_causes(
    low: Sequence[Peers], left: float, others: Sequence[Peers], settings: Settings | None
) -> list[KnownCause]:
    """Return the causes that fit some kinds of test, whose tier has the share `left`, beside all `others`."""
    kind = low[0]
    if all(one.tests[0].perftest for one in low):
        return list(_of_perftest(low, left, others, settings))
    assert settings
    if kind.tier == ON_SCALE_UP:
        return list(_of_scale_up(left, settings))
    if any(other.vouches_for(kind) and other.busy[ON_NICS] > 0.8 for other in others):
        return list(_with_sound_nics(low, left))
    return list(_of_network(low, left, settings))


def _of_scale_up(left: float, settings: Settings) -> Iterator[KnownCause]:
    is_amd = "MI" in settings.gpu.name
    if left < 0.3:
        yield _NO_PEER_TO_PEER
    switches = settings.scale_up.switches if settings.scale_up.design == "switched" else None
    count = (
        f"about {round(switches * (1 - left))} of {switches} scale-up switches"
        if switches
        else "scale-up links"
    )
    yield KnownCause(
        f"{count} are dead, or links run slow", "amd-smi xgmi" if is_amd else "nvidia-smi nvlink -s"
    )
    if left > 0.6:
        yield KnownCause(
            "the library does not use its fastest algorithm", "grep -E 'NVLS|Algo|set by env'", True
        )


def _with_sound_nics(low: Sequence[Peers], left: float) -> Iterator[KnownCause]:
    if any(len(kind.tests[0].hosts) > 2 for kind in low):
        yield KnownCause(
            f"oversubscription of about {1 / left:.1f}:1, or flows that collide", "iblinkinfo --switches-only"
        )
    yield KnownCause("the library's settings for this collective", "grep 'set by environment'", True)


def _of_network(low: Sequence[Peers], left: float, settings: Settings) -> Iterator[KnownCause]:
    out, test = settings.scale_out, low[0].tests[0]
    assert out
    hosts = max(len(test.hosts), 1)
    filled = int((test.busy[ON_NICS] > 0.5 * test.busy[ON_NICS].max()).sum())
    nics = max(filled // hosts // out.gpus_per_nic, 1) * out.nics_per_gpu
    if left * nics * out.nic_rate < _MOST_TCP_BYTES_PER_S:
        yield _TCP
    yield from _slower_nics(left, settings)
    if 0 < (used := round(left * nics)) < nics and abs(left * nics / used - 1) < _NEAR:
        yield KnownCause(f"fewer NICs: {used} of a host's {nics} are in use", "grep 'NET/.* : Using'", True)
    planes = out.plane_count
    if 0 < (up := round(left * planes)) < planes and abs(left * planes / up - 1) < _NEAR:
        yield KnownCause(f"dead planes: {planes - up} of the {planes}", _SPEEDS)
    if 0.08 < left < 0.75:
        yield from (_NO_GPU_DIRECT, _ACS)
    if left > 0.2:
        yield from (_PCIE, _CONNECTIONS)
    if left < 0.08 and left * nics * out.nic_rate >= _MOST_TCP_BYTES_PER_S:
        yield from (_NO_GPU_DIRECT, _NO_PEER_TO_PEER, _TCP)
    if all(len(kind.tests[0].hosts) > 2 for kind in low):
        yield next(_with_sound_nics(low, left))


def _slower_nics(left: float, settings: Settings | None) -> Iterator[KnownCause]:
    if settings and settings.scale_out:
        designed = settings.scale_out.nic_rate * 8 / 1e9
        for gbps in _NIC_GBPS:
            if gbps < designed and abs(left * designed / gbps - 1) < _NEAR:
                yield KnownCause(f"slower NICs: {gbps} Gb/s in place of {designed:g}", _SPEEDS)


def _of_perftest(
    low: Sequence[Peers], left: float, others: Sequence[Peers], settings: Settings | None
) -> Iterator[KnownCause]:
    slow = [run for kind in low if (run := kind.tests[0].perftest)]
    sound = [run for kind in others if not kind.is_low and (run := kind.tests[0].perftest)]
    if any(run.uses_gpu_memory for run in sound) and all(run.is_both_ways for run in slow):
        yield _PCIE._replace(cause="the PCIe path between a GPU and its NIC is slow only both ways at once")
    elif all(run.uses_gpu_memory for run in slow):
        yield from (_ACS, _PCIE, *(() if sound else _slower_nics(left, settings)))
    else:
        yield from (*_slower_nics(left, settings), _PCIE)
        yield KnownCause(
            "one queue pair does not fill the NIC", "ib_write_bw -q 4 & sleep 2; ib_write_bw -q 4 localhost"
        )
