"""`rackfabric train` and `rackfabric serve`."""

from typing import Annotated

from typer import Argument, Option

from rackfabric.base.errors import InputError
from rackfabric.base.options import BenchOptions
from rackfabric.cli.flags import ClusterFlags, Topology, cluster_of
from rackfabric.cli.output import OutputFlags, detail_for, emit
from rackfabric.workloads.options import (
    LoadOptions,
    PlacementOptions,
    SearchOptions,
    ServeOptions,
    TrainOptions,
)


def _shipped_models() -> list[str]:
    from rackfabric.workloads.llm.models import model_names

    return model_names()


_Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Hugging Face config.json, a shape file, or a shipped name such as llama-3.1-405b.",
        autocompletion=_shipped_models,
    ),
]


def train(
    model: _Model,
    *,
    layout: TrainOptions,
    search: Annotated[
        bool, Option("--search", help="Rank the layouts that fit. Options that you give are held.")
    ] = False,
    ranking: SearchOptions,
    placing: PlacementOptions,
    topology: Topology = None,
    cluster: ClusterFlags,
    engine: BenchOptions,
    output: OutputFlags,
) -> None:
    """Time a model's training step, or search for its best layout.

    Data parallelism is GPUs / (TP x PP x CP). With none of --tp, --pp, --cp and --ep, a fast layout that fits
    is chosen; with any of them, the others are 1.

    \b
    Examples:
      rackfabric train llama-3.1-405b --racks 16 --tp 8 --pp 4 --interleave 4 --seq-len 8192
      rackfabric train deepseek-v3 --racks 16 --search --plot layouts.png
    """
    if ranking and not search:
        raise InputError("--top says how many layouts a search lists. Add --search.")

    from rackfabric.questions.search_layouts import search_with_answer
    from rackfabric.questions.train import train_with_answer

    ask = search_with_answer if search else train_with_answer
    options = {**layout, **placing, **engine, **ranking}
    emit(ask(cluster_of(topology, cluster), model, options, detail_for(output)).answer, output)


def serve(
    model: _Model,
    *,
    layout: ServeOptions,
    load: LoadOptions,
    topology: Topology = None,
    cluster: ClusterFlags,
    engine: BenchOptions,
    output: OutputFlags,
) -> None:
    """Time a model's inference: latency, throughput and limits.

    \b
    Examples:
      rackfabric serve deepseek-v3 --plot throughput.png
      rackfabric serve llama-3.1-405b --racks 2 --prefill-racks 1 --tp 8 --batch 128 --context 32768
      rackfabric serve llama-3.1-70b --arrival-rate 200 --context 2048 --output-tokens 256
      rackfabric serve deepseek-v3 --max-time-per-token 20ms --max-time-to-first-token 2s
    """
    from rackfabric.questions.serve import serve_with_answer

    options = {**layout, **load, **engine}
    emit(serve_with_answer(cluster_of(topology, cluster), model, options, detail_for(output)).answer, output)
