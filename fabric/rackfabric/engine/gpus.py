"""A model's kernels on the GPUs: the resources that they use, and what collectives take from them."""

from dataclasses import dataclass

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.engine.planning.load import Usage
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.streams import Stream
from rackfabric.jobs.tasks import KernelTime
from rackfabric.library.timing import Efficiency

FULL_SPEED = Efficiency()


class KernelLoad(Usage):
    """Kernels on some GPUs under one set of faults. The unit is all of the kernels, on every GPU.

    They take a GPU's time, which they share with other jobs' kernels, and its HBM, which they share with
    transfers. `slowest` is their time on the slowest of the GPUs.
    """

    def __init__(self, planner: Planner, time: KernelTime, gpus: Ints) -> None:
        self.time, self.gpus = time, gpus
        cluster, resources, links = planner.cluster, planner.router.resources, planner.bounds
        # A job is stopped when one of its GPUs dies, so the time on a dead one only has to be finite.
        arithmetic = np.maximum(cluster.compute_health[gpus], limits.MIN_QUANTITY)
        hbm = np.maximum(cluster.hbm_health[gpus], limits.MIN_QUANTITY)
        hbm_s = time.hbm_s / hbm
        compute_s = time.compute_s / arithmetic + np.maximum(time.hidden_compute_s / arithmetic - hbm_s, 0)
        launch_s = time.launch_s / hbm  # A GPU that is slow as a whole also launches slowly.
        busy_s = compute_s + hbm_s + launch_s
        slowest = int(busy_s.argmax())
        self.slowest = KernelTime(*(float(part_s[slowest]) for part_s in (compute_s, hbm_s, launch_s)))

        # HBM is left out where these kernels and all of a GPU's links together cannot fill it. Then the
        # kernels share nothing with transfers, and their rates need not be solved together.
        link_bytes_per_s = (links.scale_up[gpus] + links.nics_of(gpus)).sum(axis=1)
        may_fill = time.hbm_bytes / busy_s[slowest] + link_bytes_per_s > resources.hbm_bytes_per_s * hbm
        on_hbm = gpus[may_fill] if time.hbm_bytes > 0 else gpus[:0]
        super().__init__(
            planner.router,
            np.concatenate((resources.first_hbm + on_hbm, resources.first_compute + gpus)),
            np.concatenate((np.full(len(on_hbm), time.hbm_bytes), busy_s * resources.hbm_bytes_per_s)),
        )


@dataclass(slots=True)
class _RunningKernels:
    gpus: int
    transfers: int  # how many run on compute units of those GPUs
    since_s: float
    lost_s: float = 0.0


class ComputeUnits:
    """Kernels lose `share` of their speed while any transfer runs on compute units of one of their GPUs.

    A set of GPUs is an integer with a bit for each, from `bit_mask`.
    """

    def __init__(self, share: float) -> None:
        self.share = share
        self.slowed = Efficiency(compute=1 - share)
        self._transfers: list[int] = []
        self._kernels: dict[Stream, _RunningKernels] = {}

    def start_kernels(self, kernels: Stream, gpus: int, now_s: float) -> Efficiency:
        """Note that some kernels start, and return the efficiency at which they do."""
        transfers = 0
        for senders in self._transfers:
            if senders & gpus:
                transfers += 1
        self._kernels[kernels] = _RunningKernels(gpus, transfers, now_s)
        return self.slowed if transfers else FULL_SPEED

    def end_kernels(self, kernels: Stream, now_s: float) -> float:
        """Note that some kernels have ended, and return the time that they lost."""
        running = self._kernels.pop(kernels)
        return running.lost_s + (self.share * (now_s - running.since_s) if running.transfers else 0.0)

    def change(self, senders: int, by: int, now_s: float) -> list[tuple[Stream, Efficiency]]:
        """Note that a transfer starts (`by` 1) or ends (-1). Return the kernels whose efficiency changes."""
        if by > 0:
            self._transfers.append(senders)
        else:
            self._transfers.remove(senders)
        changed = []
        for kernels, running in self._kernels.items():
            if running.gpus & senders:
                running.transfers += by
                if by > 0 and running.transfers == 1:
                    running.since_s = now_s
                    changed.append((kernels, self.slowed))
                elif not running.transfers:
                    running.lost_s += self.share * (now_s - running.since_s)
                    changed.append((kernels, FULL_SPEED))
        return changed
