"""The options of training, serving and replay. None stands for one that was left out."""

from collections.abc import Iterable
from typing import Annotated, TypedDict

from rackfabric.base import limits
from rackfabric.base.options import PLACEMENTS, TIME_FORMATS, Option
from rackfabric.collectives.names import DISPATCHERS

RECOMPUTES = ("none", "selective", "partial", "full", "auto")
MODULES = ("norms", "activations", "projections", "feed-forward")
FRAMEWORKS = ("megatron", "megatron-26.06", "nemo", "torchtitan", "maxtext", "llm-foundry", "primus")
ENGINES = ("vllm", "sglang", "trtllm")
DEFAULT_SEQ_LEN = DEFAULT_CONTEXT = 4096
DEFAULT_BATCH, DEFAULT_OUTPUT, DEFAULT_CHUNK, DEFAULT_DECODE_STEPS = 64, 512, 8192, 16
DEFAULT_ACCEPTANCE = 0.85  # DeepSeek reports 85 to 90% for its second token, in arXiv 2412.19437.
DEFAULT_BENCH_MODEL, DEFAULT_BENCH_TOKENS = "deepseek-v3", "1:8192"
_PRECISIONS = ("bf16", "fp16", "fp8", "fp4")
_SEARCHED = "1, or the fastest if no parallelism is given"


def _count(meaning: str, left_out: str) -> Option:
    return Option(meaning, left_out=left_out, between=(1, limits.MAX_TOKENS))


def _layers(meaning: str) -> Option:
    return Option(meaning, between=(0, limits.MAX_MODEL_LAYERS))


def _experts(meaning: str) -> Option:
    return Option(meaning, left_out="the model's", between=(1, limits.MAX_EXPERTS))


_SKEW = "The standard deviation of the experts' popularity, over its mean. 0 is balanced routing."
_DOMAIN_LIMIT = _count("The most scale-up domains that one token may visit.", "only the model's own groups")


def _dispatcher(meaning: str, left_out: str) -> Option:
    return Option(meaning, left_out=left_out, choices=DISPATCHERS)


class TrainOptions(TypedDict, total=False):
    tp: Annotated[int | None, _count("Tensor parallelism: the GPUs that split each layer.", _SEARCHED)]
    pp: Annotated[int | None, _count("Pipeline parallelism: the number of stages.", _SEARCHED)]
    cp: Annotated[int | None, _count("Context parallelism: the GPUs that split each sequence.", "1")]
    ep: Annotated[
        int | None,
        _count("Expert parallelism: the parts into which a layer's experts are divided.", _SEARCHED),
    ]
    expert_tp: Annotated[
        int | None,
        _count("The GPUs that split each expert. Below tp, experts fold over tensor groups.", "tp"),
    ]
    seq_len: Annotated[
        int | None, _count("Tokens in a sequence.", f"{DEFAULT_SEQ_LEN:,}, or GPT-2's n_positions")
    ]
    global_batch: Annotated[int | None, _count("Sequences in a step.", "a micro-batch for each GPU in use")]
    micro_batch: Annotated[int | None, _count("Sequences in a pass.", "1")]
    interleave: Annotated[
        int | None, _count("Chunks of layers on each stage.", "the most, up to 8, that divide evenly")
    ]
    recompute: Annotated[
        str | None,
        Option(
            "What the backward pass computes again, to save memory. selective is only attention. auto is the "
            "least that fits, and partial the same but at least norms and activations.",
            left_out="auto",
            choices=RECOMPUTES,
        ),
    ]
    recompute_modules: Annotated[
        str | None,
        Option(f"Recompute just these, with commas between: {', '.join(MODULES)}.", metavar="NAMES"),
    ]
    recompute_layers: Annotated[int | None, _layers("Recompute just this many whole layers of each stage.")]
    offload_layers: Annotated[
        int | None, _layers("Keep this many layers' activations of each stage on the host.")
    ]
    zero: Annotated[
        int | None,
        Option(
            "The ZeRO stage: shard nothing (0), the optimizer (1), gradients too (2), weights too (3).",
            left_out="1, or 3 with fsdp",
            between=(0, 3),
        ),
    ]
    fsdp: Annotated[
        int | None,
        _count("The data-parallel replicas that state is sharded over. Sets of them hold copies.", "all"),
    ]
    reshard: Annotated[
        str,
        Option(
            "Whether ZeRO 3 drops the gathered weights after each pass. auto keeps them under a pipeline.",
            default="auto",
            choices=("auto", "always", "never"),
        ),
    ]
    precision: Annotated[
        str,
        Option(
            "The precision of the layers' matrix products.", default="bf16", choices=(*_PRECISIONS, "mxfp8")
        ),
    ]
    gradient_precision: Annotated[
        str | None,
        Option(
            "The precision in which gradients are kept and reduced.",
            left_out="bf16, or fp32 in megatron and torchtitan",
            choices=("bf16", "fp32"),
        ),
    ]
    gather_precision: Annotated[
        str | None,
        Option(
            "The precision in which ZeRO gathers the weights of an fp8 run.",
            left_out="fp8, or bf16 in megatron",
            choices=("fp8", "bf16"),
        ),
    ]
    overlap_experts: Annotated[
        bool,
        Option("Exchange one micro-batch's tokens with the experts beside another's compute.", default=False),
    ]
    expert_skew: Annotated[float, Option(_SKEW, default=0.0, between=(0, 100), metavar="X")]
    dispatcher: Annotated[str | None, _dispatcher("How tokens reach their experts.", "the framework's usual")]
    domain_limit: Annotated[int | None, _DOMAIN_LIMIT]
    framework: Annotated[
        str | None,
        Option(
            "Take a framework's fitted speed and its defaults.", left_out="a typical one", choices=FRAMEWORKS
        ),
    ]
    sequence_parallel: Annotated[
        bool, Option("Split the work between blocks over the tensor-parallel GPUs too.", default=True)
    ]
    extrapolate: Annotated[
        bool, Option("Time a long, undisturbed step from its first rounds of micro-batches.", default=True)
    ]


class TrainJobOptions(TrainOptions, total=False):
    search: Annotated[
        bool, Option("Take the best layout on the job's GPUs, holding the options given.", default=False)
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
    tp: Annotated[
        int | None,
        _count("Tensor parallelism: the GPUs of a replica.", "the one with the most tokens a second"),
    ]
    ep: Annotated[
        int | None,
        _count(
            "Expert parallelism: the replicas that share the experts.",
            "the one with the most tokens a second, over a rack or more",
        ),
    ]
    expert_tp: Annotated[
        int | None, _count("The GPUs that split each expert. With 1, experts stay whole.", "tp")
    ]
    pp: Annotated[int | None, _count("Pipeline stages. Each has a batch of its own under way.", "1")]
    batch: Annotated[
        int | None,
        _count(
            "Sequences that a replica decodes at once.",
            f"{DEFAULT_BATCH}, or as many as fit; under a load, all that fit",
        ),
    ]
    context: Annotated[
        int | None,
        _count("Tokens in a prompt, and so in its cache.", f"{DEFAULT_CONTEXT:,}, or GPT-2's n_positions"),
    ]
    precision: Annotated[
        str | None,
        Option(
            "The precision of the weights. int8 and int4 are multiplied in BF16.",
            left_out="the model's own",
            choices=(*_PRECISIONS, "int8", "int4"),
        ),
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
    prefill_gpus: Annotated[
        int | None, _count("The first GPUs only prefill. This is in place of prefill_racks.", "none")
    ]
    prefill_tp: Annotated[int | None, _count("tp in the prefill pool.", "as in decoding")]
    prefill_ep: Annotated[int | None, _count("ep in the prefill pool.", "as in decoding")]
    overlap: Annotated[
        bool,
        Option("Run two half-batches, one's transfers beside the other's compute.", default=False),
    ]
    draft_tokens: Annotated[
        int,
        Option(
            "Speculative decoding: the tokens that a one-layer head proposes in a step.",
            default=0,
            between=(0, 16),
        ),
    ]
    acceptance: Annotated[
        float | None,
        Option(
            "The chance that a draft is accepted, if those before it were.",
            left_out=str(DEFAULT_ACCEPTANCE),
            between=(0, 1),
            metavar="X",
        ),
    ]
    expert_skew: Annotated[float | None, Option(_SKEW, left_out="as fitted", between=(0, 100), metavar="X")]
    dispatcher: Annotated[str | None, _dispatcher("How tokens reach their experts.", "the engine's usual")]
    prefill_dispatcher: Annotated[
        str | None,
        _dispatcher("How a prompt's tokens reach their experts.", "dispatcher, or else per-domain"),
    ]
    domain_limit: Annotated[int | None, _DOMAIN_LIMIT]
    graphs: Annotated[bool, Option("Launch each decode step as one recorded graph.", default=True)]
    engine: Annotated[
        str | None,
        Option("Scale the kernels' time as fitted for an engine.", left_out="a typical one", choices=ENGINES),
    ]


def _time(meaning: str, left_out: str = "") -> Option:
    return Option(meaning, left_out=left_out, metavar="TIME")


class LoadOptions(TypedDict, total=False):
    concurrency: Annotated[
        int | None,
        Option(
            "Serve requests: this many are under way, and one starts when one ends.",
            between=(1, limits.MAX_REQUESTS // 4),
        ),
    ]
    arrival_rate: Annotated[
        float | None,
        Option("Serve requests: this many arrive a second, at random.", between=(0, 1_000_000), metavar="X"),
    ]
    trace: Annotated[
        str | None,
        Option("Serve the requests of a file, as CSV or JSON.", metavar="FILE"),
    ]
    time_format: Annotated[
        str | None,
        Option(
            "The unit of a trace's times, or the order of its dates.",
            left_out="as the file shows",
            choices=TIME_FORMATS,
        ),
    ]
    max_time_per_token: Annotated[
        str | None,
        _time("Find the layout, pools and concurrency that serve the most within this mean time per token."),
    ]
    max_time_to_first_token: Annotated[
        str | None, _time("Find those that serve the most within this mean time to the first token.")
    ]
    output_tokens: Annotated[int | None, _count("Tokens in an answer.", f"{DEFAULT_OUTPUT:,}")]
    length_spread: Annotated[
        float | None,
        Option(
            "Prompts and answers are shorter by up to this share, at random.",
            left_out="0",
            between=(0, 1),
            metavar="X",
        ),
    ]
    requests: Annotated[
        int | None,
        Option(
            "The requests to serve.",
            left_out="enough to settle, or the whole trace",
            between=(1, limits.MAX_REQUESTS),
        ),
    ]
    chunk_tokens: Annotated[
        int | None, _count("The most tokens that a replica prefills in a step.", f"{DEFAULT_CHUNK:,}")
    ]
    request_cost: Annotated[str | None, _time("What the hosts add to each request.", "as fitted")]
    warm_up: Annotated[
        bool,
        Option("Count only the steady state. Off, every request counts, as in a benchmark.", default=True),
    ]


class ServeJobOptions(ServeOptions, LoadOptions, total=False):
    tokens: Annotated[
        int,
        Option(
            "The decode steps that follow the prefill of a fixed batch.",
            default=DEFAULT_DECODE_STEPS,
            between=(1, 100_000),
        ),
    ]


class ExpertShapeOptions(TypedDict, total=False):
    model: Annotated[
        str | None,
        Option("For moe-*: the model whose experts to take.", left_out=DEFAULT_BENCH_MODEL, metavar="NAME"),
    ]
    hidden: Annotated[int | None, _count("For moe-*: the values in a token.", "the model's")]
    top_k: Annotated[int | None, _experts("For moe-*: the experts that a token picks.")]
    experts: Annotated[int | None, _experts("For moe-*: the experts of a layer.")]
    bytes_per_value: Annotated[
        float | None,
        Option("For moe-*: a value's size.", left_out="the model's, or 2", between=(0, 16), metavar="X"),
    ]
    skew: Annotated[
        float | None,
        Option("For moe-*: the i-th expert's popularity is i^-skew.", between=(0, 10), metavar="X"),
    ]
    domain_limit: Annotated[int | None, _count("For moe-*: the most domains that a token may visit.", "")]


class ExpertBenchOptions(ExpertShapeOptions, total=False):
    tokens: Annotated[
        int | str | Iterable[int | str] | None,
        Option(
            "For moe-*: the tokens on each GPU, as a number, a list or a doubling range.",
            left_out=DEFAULT_BENCH_TOKENS,
        ),
    ]
    dispatcher: Annotated[
        str | Iterable[str] | None,
        Option(f"For moe-*: one or more of {', '.join(DISPATCHERS)}, or all.", left_out=DISPATCHERS[0]),
    ]


class ReplayOptions(TypedDict, total=False):
    compute_scale: Annotated[
        float,
        Option(
            "The factor on the kernels' recorded time: 0.5 for a GPU twice as fast.",
            1.0,
            between=(0, 1000),
            metavar="X",
        ),
    ]
    host_scale: Annotated[
        float,
        Option("The same for the host's time between launches.", default=1.0, between=(0, 1000), metavar="X"),
    ]
    replicas: Annotated[
        int,
        Option(
            "Run this many copies of the job. Its outermost groups take in all of them.",
            1,
            between=(1, 1_000_000),
        ),
    ]
    join_replicas: Annotated[
        bool,
        Option(
            "Off, the copies share no group, as is right for a trace of tensor parallelism alone.",
            default=True,
        ),
    ]
    recorded_ranks: Annotated[
        int | None,
        Option(
            "The ranks of the recorded job, if the trace does not tell.",
            left_out="all",
            between=(1, limits.MAX_NAMED_RANKS),
        ),
    ]
