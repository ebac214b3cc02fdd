"""`rackfabric train` and `rackfabric serve`."""

from typing import Annotated, Any

from typer import Argument, Option

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit
from rackfabric.errors import InputError


def _shipped_models() -> list[str]:
    from rackfabric.llm.models import model_names

    return model_names()


def _number(flag: str, text: str) -> object:
    return Option(flag, metavar="N", help=text)


def _choice(flag: str, choices: str, text: str) -> object:
    return Option(flag, metavar=choices, help=text, autocompletion=lambda: choices.split("|"))


_Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Hugging Face config.json, or a shipped name such as llama-3.1-405b: see `rackfabric list`.",
        autocompletion=_shipped_models,
    ),
]
_Count = int | None


def train(
    model: _Model,
    tp: Annotated[_Count, _number("--tp", "Tensor parallelism: GPUs that split each layer.")] = None,
    pp: Annotated[_Count, _number("--pp", "Pipeline parallelism: stages.")] = None,
    cp: Annotated[_Count, _number("--cp", "Context parallelism: GPUs that split each sequence.")] = None,
    ep: Annotated[_Count, _number("--ep", "Expert parallelism, carved out of data parallelism.")] = None,
    seq_len: Annotated[
        _Count, _number("--seq-len", "Tokens a sequence.  [default: 4096, or n_positions]")
    ] = None,
    global_batch: Annotated[
        _Count, _number("--global-batch", "Sequences a step.  [default: a micro-batch for each GPU]")
    ] = None,
    micro_batch: Annotated[_Count, _number("--micro-batch", "Sequences a pass.  [default: 1]")] = None,
    interleave: Annotated[_Count, _number("--interleave", "Chunks of layers a stage.  [default: 1]")] = None,
    recompute: Annotated[
        str | None,
        _choice("--recompute", "none|selective|full", "What backward works out again.  [default: none]"),
    ] = None,
    zero: Annotated[
        _Count,
        _number(
            "--zero",
            "Shard nothing (0), the optimizer (1), gradients too (2), weights too (3).  [default: 1]",
        ),
    ] = None,
    precision: Annotated[
        str, _choice("--precision", "bf16|fp8|fp4", "Of the layers' matrix products.")
    ] = "bf16",
    sequence_parallel: Annotated[
        bool, Option("--sequence-parallel/--no-sequence-parallel", help="Split the work between blocks too.")
    ] = True,
    search: Annotated[
        bool, Option("--search", help="Rank the layouts that fit. Options that you give are held.")
    ] = False,
    top: Annotated[_Count, _number("--top", "Layouts that --search lists.  [default: 10]")] = None,
    ranks: options.Ranks = None,
    topology: options.Topology = None,
    racks: options.Racks = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    ideal: options.Ideal = False,
    sharing: options.Sharing = None,
    seed: options.Seed = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    plot_kind: options.PlotKind = None,
    out: options.Out = None,
) -> None:
    """Time a language model's training step, or search for its best layout.

    Data parallelism is GPUs / (TP x PP x CP). With none of --tp, --pp, --cp and --ep, the model is cut just
    enough to fit; with any of them, the others are 1.

    \b
    Examples:
      rackfabric train llama-3.1-405b --racks 16 --tp 8 --pp 4 --interleave 4 --seq-len 8192
      rackfabric train deepseek-v3 --racks 16 --search --plot layouts.png
    """
    output = Output(format, plot, out, plot_kind)
    if top is not None and not search:
        raise InputError("--top says how many layouts a search lists. Add --search.")

    from rackfabric.llm.models import read_model
    from rackfabric.llm.training.defaults import TrainOptions
    from rackfabric.llm.training.search import search_layouts
    from rackfabric.llm.training.step import train as time_step
    from rackfabric.present.llm_train import search_answer, train_answer

    layout = TrainOptions(
        tp,
        pp,
        cp,
        ep,
        seq_len,
        global_batch,
        micro_batch,
        interleave,
        recompute,
        zero,
        precision,
        sequence_parallel,
    )
    given: dict[str, Any] = {**vars(layout), "ranks": ranks, "sharing": sharing or "auto"}
    shape = read_model(model)
    cluster = options.ClusterFlags(topology, racks, settings, fail, degrade, ideal, seed).cluster()
    if search:
        found = search_layouts(cluster, shape, **given, top=10 if top is None else top)
        emit(search_answer(cluster, found, given), output)
    else:
        emit(train_answer(cluster, time_step(cluster, shape, **given), given), output)


def serve(
    model: _Model,
    tp: Annotated[_Count, _number("--tp", "GPUs of a replica.  [default: the fewest that fit]")] = None,
    ep: Annotated[_Count, _number("--ep", "Replicas that share the experts.  [default: a rack's]")] = None,
    batch: Annotated[
        _Count,
        _number("--batch", "Sequences that a replica decodes at once.  [default: 64, or all that fit]"),
    ] = None,
    context: Annotated[
        _Count,
        _number("--context", "Tokens of a prompt, and so of its cache.  [default: 4096, or n_positions]"),
    ] = None,
    precision: Annotated[
        str | None, _choice("--precision", "bf16|fp8|fp4", "Of the weights.  [default: the model's own]")
    ] = None,
    cache_precision: Annotated[
        str, _choice("--cache-precision", "bf16|fp8|fp4", "Of the KV cache.")
    ] = "bf16",
    prefill_racks: Annotated[
        int, _number("--prefill-racks", "Racks that only prefill, and send each cache to the others.")
    ] = 0,
    overlap: Annotated[
        bool, Option("--overlap", help="Run half the batch's transfers beside the other half's compute.")
    ] = False,
    ranks: options.Ranks = None,
    topology: options.Topology = None,
    racks: options.Racks = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    ideal: options.Ideal = False,
    sharing: options.Sharing = None,
    seed: options.Seed = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    plot_kind: options.PlotKind = None,
    out: options.Out = None,
) -> None:
    """Time a language model's inference: first token, later tokens, throughput and what limits it.

    \b
    Examples:
      rackfabric serve deepseek-v3 --plot throughput.png
      rackfabric serve llama-3.1-405b --racks 2 --prefill-racks 1 --tp 8 --batch 128 --context 32768
    """
    output = Output(format, plot, out, plot_kind)

    from rackfabric.llm.models import read_model
    from rackfabric.llm.serving.deployment import serve as time_serving
    from rackfabric.llm.serving.layout import ServeOptions
    from rackfabric.present.llm_serve import serve_answer

    layout = ServeOptions(tp, ep, batch, context, precision, cache_precision, prefill_racks, overlap)
    given: dict[str, Any] = {**vars(layout), "ranks": ranks, "sharing": sharing or "auto"}
    shape = read_model(model)
    cluster = options.ClusterFlags(topology, racks, settings, fail, degrade, ideal, seed).cluster()
    emit(serve_answer(cluster, time_serving(cluster, shape, **given), given), output)
