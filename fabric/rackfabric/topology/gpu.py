"""The `[gpu]` table of a preset: memory and arithmetic."""

from rackfabric.files.schema import Flops, Model, Rate, Size


class Gpu(Model):
    """One GPU. An imported graph may leave everything out."""

    name: str = "GPU"
    hbm_capacity: Size | None = None
    hbm_rate: Rate | None = None
    bf16_flops: Flops | None = None
    fp8_flops: Flops | None = None
    fp4_flops: Flops | None = None
