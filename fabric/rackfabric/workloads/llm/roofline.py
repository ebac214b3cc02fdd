"""How long a kernel takes: the slower of its arithmetic and its memory traffic, plus its launch."""

from dataclasses import replace

from rackfabric.base.errors import InputError
from rackfabric.jobs.tasks import KernelTime
from rackfabric.topology.gpu import Gpu

BYTES_OF = {"bf16": 2.0, "fp8": 1.0, "mxfp8": 1.0, "fp4": 0.5}
BF16_BYTES = BYTES_OF["bf16"]


def as_timed(precision: str) -> str:
    """Return one of `BYTES_OF`. FP16 has BF16's size and rate."""
    return "bf16" if precision == "fp16" else precision


class Roofline:
    """One GPU's kernels, with weight matrices in `precision`.

    `ideal` runs them at the peak rates. `slowness` is a framework's factor on the time of all of them.
    """

    def __init__(self, gpu: Gpu, precision: str, ideal: bool = False, slowness: float = 1.0) -> None:
        self.precision, self.gpu, self.ideal, self.slowness = precision, gpu, ideal, slowness
        self.hbm_bytes = _needed(gpu, "hbm_capacity", "432GB")
        self.peak_flops = _needed(gpu, f"{precision.removeprefix('mx')}_flops", "5PFLOP/s")
        self.fused_attention = gpu.fused_attention
        self.tensor_overlap = gpu.tensor_overlap
        if ideal:
            efficiencies = {key: 1.0 for key in Gpu.model_fields if key.endswith("_efficiency")}
            gpu, slowness = gpu.model_copy(update={**efficiencies, "kernel_launch": 0.0}), 1.0
        wide_flops, hbm_rate = _needed(gpu, "bf16_flops", "5PFLOP/s"), _needed(gpu, "hbm_rate", "8TB/s")
        self._wide_flops = wide_flops * gpu.matmul_efficiency / slowness
        self._narrow_flops = self.peak_flops * gpu.narrow_matmul_efficiency / slowness
        self._attention_flops = wide_flops * gpu.attention_efficiency / slowness
        self._bytes_per_s = hbm_rate * gpu.hbm_efficiency / slowness
        self._streamed_bytes_per_s = hbm_rate * gpu.elementwise_efficiency / slowness
        self.launch_s = gpu.kernel_launch * slowness

    def _kernel(self, arithmetic_s: float, moved_bytes: float) -> KernelTime:
        memory_s = moved_bytes / self._bytes_per_s
        if arithmetic_s >= memory_s:
            return KernelTime(compute_s=arithmetic_s, launch_s=self.launch_s, hbm_bytes=moved_bytes)
        return KernelTime(
            hbm_s=memory_s, launch_s=self.launch_s, hidden_compute_s=arithmetic_s, hbm_bytes=moved_bytes
        )

    def stream(self, moved_bytes: float, kernels: int = 1) -> KernelTime:
        """Return the time of kernels that only read and write memory."""
        memory_s = moved_bytes / self._streamed_bytes_per_s
        return KernelTime(hbm_s=memory_s, launch_s=kernels * self.launch_s, hbm_bytes=moved_bytes)

    def matmul(
        self,
        rows: float,
        inner: float,
        columns: float,
        copies: float = 1,
        wide: bool = False,
    ) -> KernelTime:
        """Return the time of `copies` products of rows x inner by inner x columns, in one kernel.

        `wide` keeps it in BF16. The result is written after the arithmetic and not beside it, which is
        why a product with a short inner dimension falls further below the peak.
        """
        narrow = self.precision != "bf16" and not wide
        flops, each_bytes = (
            (self._narrow_flops, BYTES_OF[self.precision]) if narrow else (self._wide_flops, BF16_BYTES)
        )
        written_s = copies * rows * columns * BF16_BYTES / self._bytes_per_s
        read_bytes = copies * (rows + columns) * inner * each_bytes
        return self._kernel(
            2 * copies * rows * inner * columns / flops + written_s,
            read_bytes + written_s * self._bytes_per_s,
        )

    def attention(self, flops: float, moved_bytes: float) -> KernelTime:
        """Return the time of a fused attention kernel, which is always in BF16."""
        return self._kernel(flops / self._attention_flops, moved_bytes)

    def cached_attention(self, flops: float, moved_bytes: float) -> KernelTime:
        """Return the time of attention over a cache, which has no mask and runs as a matrix product does."""
        return self._kernel(flops / self._wide_flops, moved_bytes)

    def unfused_attention(self, flops: float, moved_bytes: float) -> KernelTime:
        """Return the time of attention as four kernels that pass the scores through memory."""
        streamed, arithmetic_s = self.stream(moved_bytes, 4), flops / self._wide_flops
        if arithmetic_s > streamed.hbm_s:
            return replace(streamed, compute_s=arithmetic_s, hbm_s=0.0)
        return replace(streamed, hidden_compute_s=arithmetic_s)


def _needed(gpu: Gpu, key: str, example: str) -> float:
    value: float | None = getattr(gpu, key)
    if not value:
        other = "Use another precision, or add" if key.startswith("fp") else "Add"
        raise InputError(
            f"the topology gives no gpu.{key} for its {gpu.name}. "
            f"{other} it, as in --set gpu.{key}={example}."
        )
    return value
