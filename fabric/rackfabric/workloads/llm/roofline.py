"""How long a kernel takes: the slower of its arithmetic and its memory traffic, plus its launch."""

from dataclasses import replace

from rackfabric.base.errors import InputError
from rackfabric.jobs.tasks import KernelTime
from rackfabric.topology.settings import Gpu

# With their scales. MXFP8 keeps a byte for every 32 values, and AWQ and GPTQ 20 bits for every 128.
_BYTES_PER_VALUE = {"bf16": 2.0, "fp8": 1.0, "mxfp8": 1 + 1 / 32, "int8": 1.0, "int4": 0.5 + 2.5 / 128}
BF16_BYTES = _BYTES_PER_VALUE["bf16"]


def value_bytes(precision: str, fp4_block: int) -> float:
    """Return the size of a value with its share of the scales. In FP4, a block shares a one-byte scale."""
    return 0.5 + 1 / fp4_block if precision == "fp4" else _BYTES_PER_VALUE[precision]


def timed_precision(precision: str) -> str:
    """FP16 is timed as BF16, which has the same size and rate."""
    return "bf16" if precision == "fp16" else precision


def arithmetic_precision(precision: str) -> str:
    """Integer weights are widened as they are read, and everything else stays in BF16."""
    return "bf16" if precision in ("int8", "int4") else precision


class Roofline:
    """Times kernels on one GPU, with the weight matrices in `precision`.

    With `ideal`, kernels run at the peak rates. `slowness` is a framework's factor on every kernel's time.
    """

    def __init__(self, gpu: Gpu, precision: str, ideal: bool = False, slowness: float = 1.0) -> None:
        self.weight_bytes = value_bytes(precision, gpu.fp4_block)
        precision = arithmetic_precision(precision)
        self.input_bytes = value_bytes(precision, gpu.fp4_block)  # of a value that enters a matrix product
        self.precision, self.gpu, self.ideal, self.slowness = precision, gpu, ideal, slowness
        self.hbm_bytes = _required_figure(gpu, "hbm_capacity", "432GB")
        self.peak_flops = _required_figure(gpu, f"{precision.removeprefix('mx')}_flops", "5PFLOP/s")
        self.fused_attention = gpu.fused_attention
        self.tensor_overlap = gpu.tensor_overlap
        if ideal:
            efficiencies = {key: 1.0 for key in Gpu.model_fields if key.endswith("_efficiency")}
            gpu, slowness = gpu.model_copy(update={**efficiencies, "kernel_launch": 0.0}), 1.0
        bf16_peak = _required_figure(gpu, "bf16_flops", "5PFLOP/s")
        hbm_rate = _required_figure(gpu, "hbm_rate", "8TB/s")
        self._bf16_flops_per_s = bf16_peak * gpu.matmul_efficiency / slowness
        self._narrow_flops_per_s = self.peak_flops * gpu.narrow_matmul_efficiency / slowness
        self._attention_flops_per_s = bf16_peak * gpu.attention_efficiency / slowness
        self._bytes_per_s = hbm_rate * gpu.hbm_efficiency / slowness
        self._elementwise_bytes_per_s = hbm_rate * gpu.elementwise_efficiency / slowness
        self.launch_s = gpu.kernel_launch * slowness

    def _kernel(self, arithmetic_s: float, moved_bytes: float) -> KernelTime:
        memory_s = moved_bytes / self._bytes_per_s
        if arithmetic_s >= memory_s:
            return KernelTime(compute_s=arithmetic_s, launch_s=self.launch_s, hbm_bytes=moved_bytes)
        return KernelTime(
            hbm_s=memory_s, launch_s=self.launch_s, hidden_compute_s=arithmetic_s, hbm_bytes=moved_bytes
        )

    def elementwise(self, moved_bytes: float, kernels: int = 1) -> KernelTime:
        """Return the time of kernels that only read and write memory."""
        memory_s = moved_bytes / self._elementwise_bytes_per_s
        return KernelTime(hbm_s=memory_s, launch_s=kernels * self.launch_s, hbm_bytes=moved_bytes)

    def matmul(
        self, rows: float, inner: float, columns: float, copies: float = 1, in_bf16: bool = False
    ) -> KernelTime:
        """Return the time of `copies` products of rows x inner by inner x columns, in one kernel.

        `in_bf16` overrides the precision. The result is written after the arithmetic, with no overlap, so a
        product with a short inner dimension falls further below the peak.
        """
        narrow = self.precision != "bf16" and not in_bf16
        flops_per_s = self._narrow_flops_per_s if narrow else self._bf16_flops_per_s
        input_bytes, weight_bytes = (
            (BF16_BYTES, BF16_BYTES) if in_bf16 else (self.input_bytes, self.weight_bytes)
        )
        written_s = copies * rows * columns * BF16_BYTES / self._bytes_per_s
        read_bytes = copies * inner * (rows * input_bytes + columns * weight_bytes)
        return self._kernel(
            2 * copies * rows * inner * columns / flops_per_s + written_s,
            read_bytes + written_s * self._bytes_per_s,
        )

    def attention(self, flops: float, moved_bytes: float) -> KernelTime:
        """Return the time of a fused attention kernel, which is always in BF16."""
        return self._kernel(flops / self._attention_flops_per_s, moved_bytes)

    def cached_attention(self, flops: float, moved_bytes: float) -> KernelTime:
        """Return the time of attention over a cache, which has no mask and runs as a matrix product does."""
        return self._kernel(flops / self._bf16_flops_per_s, moved_bytes)

    def unfused_attention(self, flops: float, moved_bytes: float) -> KernelTime:
        """Return the time of attention as four kernels that pass the scores through memory."""
        memory_bound, arithmetic_s = self.elementwise(moved_bytes, 4), flops / self._bf16_flops_per_s
        if arithmetic_s > memory_bound.hbm_s:
            return replace(memory_bound, compute_s=arithmetic_s, hbm_s=0.0)
        return replace(memory_bound, hidden_compute_s=arithmetic_s)


def _required_figure(gpu: Gpu, key: str, example: str) -> float:
    value: float | None = getattr(gpu, key)
    if not value:
        advice = "Use another precision, or add" if key.startswith("fp") else "Add"
        raise InputError(
            f"the topology gives no gpu.{key} for its {gpu.name}. "
            f"{advice} it, as in --set gpu.{key}={example}."
        )
    return value
