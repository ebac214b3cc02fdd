"""The options of training and serving. None stands for one that was left out."""

from typing import Annotated, TypedDict

from rackfabric import limits
from rackfabric.options.common import PLACEMENTS
from rackfabric.options.declare import Option

RECOMPUTES = ("none", "selective", "full")
DEFAULT_SEQ_LEN = DEFAULT_CONTEXT = 4096
DEFAULT_BATCH = 64
_PRECISIONS = ("bf16", "fp16", "fp8", "fp4")
_LEAST_CUT = "1, or just enough to fit if no parallelism is given"


def _count(meaning: str, left_out: str) -> Option:
    return Option(meaning, left_out=left_out, between=(1, limits.MAX_TOKENS))


class TrainOptions(TypedDict, total=False):
    tp: Annotated[int | None, _count("Tensor parallelism: the GPUs that split each layer.", _LEAST_CUT)]
    pp: Annotated[int | None, _count("Pipeline parallelism: the number of stages.", _LEAST_CUT)]
    cp: Annotated[int | None, _count("Context parallelism: the GPUs that split each sequence.", "1")]
    ep: Annotated[
        int | None,
        _count("Expert parallelism. It must divide the experts and the data-parallel replicas.", _LEAST_CUT),
    ]
    seq_len: Annotated[
        int | None, _count("Tokens in a sequence.", f"{DEFAULT_SEQ_LEN:,}, or GPT-2's n_positions")
    ]
    global_batch: Annotated[int | None, _count("Sequences in a step.", "a micro-batch for each GPU")]
    micro_batch: Annotated[int | None, _count("Sequences in a pass.", "1")]
    interleave: Annotated[int | None, _count("Chunks of layers on each stage.", "1")]
    recompute: Annotated[
        str | None,
        Option(
            "What the backward pass computes again, to save memory; selective is only attention.",
            left_out="none",
            choices=RECOMPUTES,
        ),
    ]
    zero: Annotated[
        int | None,
        Option(
            "The ZeRO stage: shard nothing (0), the optimizer (1), gradients too (2), weights too (3).",
            left_out="1",
            between=(0, 3),
        ),
    ]
    precision: Annotated[
        str, Option("The precision of the layers' matrix products.", default="bf16", choices=_PRECISIONS)
    ]
    sequence_parallel: Annotated[
        bool, Option("Split the work between blocks over the tensor-parallel GPUs too.", default=True)
    ]
    extrapolate: Annotated[
        bool, Option("Time a long, undisturbed step from its first rounds of micro-batches.", default=True)
    ]


class PlacementOptions(TypedDict, total=False):
    placement: Annotated[
        str | None,
        Option(
            "Which GPUs a number of ranks takes. aligned keeps groups whole, in few racks, and uses spares.",
            left_out="aligned",
            choices=PLACEMENTS,
        ),
    ]


class SearchOptions(TypedDict, total=False):
    top: Annotated[int, Option("The number of layouts that a search lists.", default=10, between=(1, 100))]


class ServeOptions(TypedDict, total=False):
    tp: Annotated[int | None, _count("Tensor parallelism: the GPUs of a replica.", "the fewest that fit")]
    ep: Annotated[
        int | None,
        _count(
            "Expert parallelism: the replicas that share the experts.",
            "as many as fill a rack, or more to fit",
        ),
    ]
    batch: Annotated[
        int | None, _count("Sequences that a replica decodes at once.", f"{DEFAULT_BATCH}, or as many as fit")
    ]
    context: Annotated[
        int | None,
        _count("Tokens in a prompt, and so in its cache.", f"{DEFAULT_CONTEXT:,}, or GPT-2's n_positions"),
    ]
    precision: Annotated[
        str | None, Option("The precision of the weights.", left_out="the model's own", choices=_PRECISIONS)
    ]
    cache_precision: Annotated[
        str, Option("The precision of the KV cache.", default="bf16", choices=_PRECISIONS)
    ]
    prefill_racks: Annotated[
        int,
        Option(
            "The first racks only prefill, and send each cache to a decode GPU.",
            default=0,
            between=(0, limits.MAX_TOKENS),
        ),
    ]
    overlap: Annotated[
        bool,
        Option("Run two half-batches, one's transfers beside the other's compute.", default=False),
    ]


class ServeJobOptions(ServeOptions, total=False):
    tokens: Annotated[
        int, Option("The decode steps that follow the prefill.", default=16, between=(1, 100_000))
    ]
