"""Tables of measured training and serving runs, as the options that repeat each run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.table import Columns, Table, find_header, parse_table
from rackfabric.base.files.text import read_text
from rackfabric.base.files.where import located
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.llm.options import ENGINES, FRAMEWORKS
from rackfabric.workloads.llm.shape import ModelShape

TRAINING, SERVING = "training", "serving"
LOADS = ("closed", "static", "offline", "decode-only", "prefill-only")
_COMMON = ("run_id", "system", "gpus", "model")
_NEEDED = {TRAINING: (*_COMMON, "seq_len", "global_batch"), SERVING: (*_COMMON, "input_tokens")}
_COUNTS = {
    TRAINING: (
        "gpus",
        "seq_len",
        "global_batch",
        "micro_batch",
        "tp",
        "pp",
        "cp",
        "ep",
        "expert_tp",
        "interleave",
        "fsdp",
        "zero",
    ),
    SERVING: (
        *(
            "gpus",
            "tp",
            "pp",
            "ep",
            "dp_attention",
            "prefill_gpus",
            "decode_gpus",
            "prefill_tp",
            "prefill_ep",
        ),
        *("prefill_dp_attention", "input_tokens", "output_tokens", "concurrency"),
    ),
}
FIGURES = {
    TRAINING: ("step_time_s", "tokens_per_s_per_gpu", "peak_memory_bytes"),
    SERVING: (
        "ttft_s",
        "tpot_s",
        "output_tokens_per_s_per_gpu",
        "ttft_median_s",
        "e2e_s",
        "input_tokens_per_s_per_gpu",
    ),
}
_WORDS = {
    TRAINING: ("framework", "precision", "recompute", "hbm_capacity", "hbm_rate"),
    SERVING: ("engine", "weights_dtype", "kv_dtype", "speculative", "load", "overlap"),
}


@dataclass(frozen=True)
class Run:
    """One row. A prediction sees all but `measured`. `load` is empty for training."""

    run_id: str
    where: str
    system: str
    gpus: int
    shape: ModelShape
    options: Mapping[str, Any]
    settings: Mapping[str, Any]
    measured: Mapping[str, float]
    load: str = ""


def _columns(kind: str) -> Columns:
    more = ("length_ratio",) if kind == SERVING else ()
    return dict.fromkeys((*_NEEDED[kind], *_COUNTS[kind], *FIGURES[kind], *_WORDS[kind], *more), ())


def kind_of_table(path: Path) -> str | None:
    """Return TRAINING or SERVING by a table's columns, or None for any other table."""
    marks = {"seq_len": TRAINING, "global_batch": TRAINING, "input_tokens": SERVING, "tpot_s": SERVING}
    header = find_header(read_text(path), path, dict.fromkeys((*_COMMON, *marks), ()))
    return next((kind for name, kind in marks.items() if header and name in header.places), None)


def read_runs(path: Path, kind: str) -> list[Run]:
    text, columns = read_text(path), _columns(kind)
    table = parse_table(text, path, find_header(text, path, columns), columns, columns.keys() - _NEEDED[kind])
    if len(table) > limits.MAX_MODEL_RUNS:
        raise InputError(f"{path}: {len(table):,} rows; the limit is {limits.MAX_MODEL_RUNS:,}. Split it.")
    shape_of, runs = cache(lambda name: read_model(name, path.parent)), []
    for row, cells in enumerate(_rows(table, kind)):
        with located(table.where(row)):
            if missing := [name for name in _NEEDED[kind] if name not in cells]:
                raise InputError(f"{missing[0]} is empty. Fill it in.")
            if wrong := [
                k for k, v in cells.items() if not isinstance(v, str) and v <= -(k in ("fsdp", "zero"))
            ]:
                raise InputError(f"{wrong[0]} must be above zero. If it is not known, leave it empty.")
            measured = {name: cells[name] for name in FIGURES[kind] if name in cells}
            run = Run(
                cells["run_id"],
                table.where(row),
                cells["system"],
                cells["gpus"],
                shape_of(cells["model"]),
                {},
                {},
                measured,
            )
            run = _training(run, cells) if kind == TRAINING else _serving(run, cells)
            if not run.measured:
                raise InputError(f"nothing is measured. Give one of: {', '.join(FIGURES[kind])}.")
        runs.append(run)
    return runs


def _rows(table: Table, kind: str) -> Iterator[dict[str, Any]]:
    """Yield each row's cells that are not empty."""
    values: dict[str, list[Any]] = {}
    for name in _columns(kind):
        if name in _COUNTS[kind]:
            values[name] = table.integers(name, empty=0).tolist()
        elif name in (*FIGURES[kind], "length_ratio"):
            values[name] = table.numbers(name, empty=0.0).tolist()
        else:
            values[name] = table.text(name)
    texts = {name: table.text(name) for name in values}
    return (
        {name: column[row] for name, column in values.items() if texts[name][row]}
        for row in range(len(table))
    )


def _named_in(text: str, names: tuple[str, ...]) -> str | None:
    """Return the software that a cell names. In one such as "Primus Megatron" it is the first."""
    folded = text.lower().replace(" ", "-").replace("tensorrt-llm", "trtllm")
    return min((name for name in names if name in folded), key=folded.index, default=None)


def _training(run: Run, cells: dict[str, Any]) -> Run:
    options = {
        name: cells[name] for name in (*_COUNTS[TRAINING][1:], "precision", "recompute") if name in cells
    }
    options["framework"] = _named_in(cells.get("framework", ""), FRAMEWORKS)
    release = re.search(r"\b\d\d\.\d\d", cells.get("framework", ""))
    if options["framework"] == "megatron" and release and release[0] >= "26.06":
        options["framework"] = "megatron-26.06"  # With experts, it is a third faster than those before.
    if options["framework"] == "torchtitan":
        options["gradient_precision"] = "fp32"  # Its default. NVIDIA's and AMD's benchmarks use BF16.
    replicas = run.gpus // (options.get("tp", 1) * options.get("pp", 1) * options.get("cp", 1))
    # Where experts have a mesh axis of their own, the sharding degree is printed without it.
    options["fsdp"] = min(options.get("fsdp", 0) * options.get("ep", 1), replicas) or None
    if not run.shape.experts:
        options.pop("expert_tp", None)
    settings = {f"gpu.{name}": cells[name] for name in ("hbm_capacity", "hbm_rate") if name in cells}
    measured = dict(run.measured)
    if rate := measured.get("tokens_per_s_per_gpu"):
        measured = {"step_time_s": options["global_batch"] * options["seq_len"] / run.gpus / rate} | measured
    if "step_time_s" not in measured:
        raise InputError("give step_time_s or tokens_per_s_per_gpu.")
    return replace(run, options=options, settings=settings | {"gpu.fused_attention": True}, measured=measured)


def _serving(run: Run, cells: dict[str, Any]) -> Run:
    load, shape = choose("load", cells.get("load", "closed"), LOADS), run.shape
    precision = cells.get("weights_dtype", shape.stored_precision).lower()
    if not 0.5 <= (ratio := cells.get("length_ratio", 1.0)) <= 1:
        raise InputError(f"length_ratio is {ratio:g}. Give a share from 0.5 to 1.")
    tp, parts = cells.get("tp", 1), cells.get("ep", 1)
    replicas = cells.get("dp_attention", 1) if parts > 1 else 1
    options = {
        "tp": tp,
        "ep": replicas,
        "expert_tp": max(tp * replicas // parts, 1) if parts > 1 else None,
        "pp": cells.get("pp"),
        "precision": precision,
        "cache_precision": cells.get("kv_dtype", "fp8" if precision in ("fp8", "fp4") else "bf16"),
        "context": cells["input_tokens"],
        "output_tokens": cells.get("output_tokens"),
        "concurrency": cells.get("concurrency"),
        "length_spread": 2 * (1 - ratio),
        "draft_tokens": int(
            choose("speculative", cells.get("speculative", "none"), ("none", "mtp", "eagle")) != "none"
        ),
        "overlap": choose("overlap", cells.get("overlap", "no"), ("yes", "no")) == "yes",
        "engine": _named_in(cells.get("engine", ""), ENGINES),
    }
    if "prefill_gpus" in cells and not load.endswith("only"):
        own_parts = cells.get("prefill_ep", parts)
        options |= {
            "prefill_gpus": cells["prefill_gpus"],
            "prefill_tp": cells.get("prefill_tp", tp),
            "prefill_ep": cells.get("prefill_dp_attention", replicas) if own_parts > 1 else 1,
        }
    return replace(run, options=options, load=load)
