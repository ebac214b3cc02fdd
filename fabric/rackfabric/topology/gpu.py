"""The `[gpu]` table of a preset: memory, arithmetic, and who moves the data."""

from typing import Annotated

from pydantic import Field

from rackfabric.base.files.schema import Flops, Model, Rate, Share, Size, Time, one_of
from rackfabric.topology.figure_types import Efficiency


class Gpu(Model):
    """One GPU. An imported graph may leave everything out.

    The efficiencies are shares of the peak rates; `workloads/llm/roofline.py` turns them into times.
    `tensor_overlap` is the share of sequence parallelism's blocking transfers that the software pipelines
    with the matrix products beside them. While a collective runs on compute units, compute beside it loses
    `collective_share` of its speed; DMA engines take none.
    """

    name: str = "GPU"
    hbm_capacity: Size | None = None
    hbm_rate: Rate | None = None
    bf16_flops: Flops | None = None
    fp8_flops: Flops | None = None
    fp4_flops: Flops | None = None
    matmul_efficiency: Efficiency = 0.58
    narrow_matmul_efficiency: Efficiency = 0.5
    attention_efficiency: Efficiency = 0.35
    hbm_efficiency: Efficiency = 0.8
    elementwise_efficiency: Efficiency = 0.65
    serving_hbm_efficiency: Efficiency = 0.8
    kernel_launch: Time = 4e-6
    graph_launch: Time = 4e-6  # of a kernel or a collective inside a recorded graph
    host_rate: Rate | None = None  # to the host's memory, in one direction
    fused_attention: bool = True
    tensor_overlap: Share = 0.9
    data_mover: Annotated[str, one_of("data mover", "dma", "compute-units")] = "compute-units"
    collective_share: Annotated[Share, Field(lt=1)] = 0.12

    @property
    def lost_to_collectives(self) -> float:
        """The share of their speed that kernels lose while a transfer runs beside them."""
        return self.collective_share if self.data_mover == "compute-units" else 0.0
