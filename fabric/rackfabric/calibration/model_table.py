"""Read a table of training or serving runs, and turn each row into the options of `train` or `serve`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError, choose
from rackfabric.calibration.run_scores import SERVING, TRAINING
from rackfabric.calibration.run_table import Cells, RunColumns, read_run_table
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import ENGINES, FRAMEWORKS

_LOADS = ("closed", "static", "offline", "decode-only", "prefill-only")

_COMMON = ("run_id", "system", "gpus", "model")
_TRAINING_WORDS = ("dispatcher", "precision", "recompute", "gradient_precision", "gather_precision")
_TRAINING_COUNTS = (
    *("seq_len", "global_batch", "micro_batch"),
    *("tp", "pp", "cp", "ep", "expert_tp", "interleave", "fsdp", "zero"),
)
_SERVING_COUNTS = (
    *("tp", "pp", "ep", "dp_attention"),
    *("prefill_gpus", "decode_gpus", "prefill_tp", "prefill_ep", "prefill_dp_attention"),
    *("input_tokens", "output_tokens", "concurrency"),
)
_MEASURED = {
    TRAINING: ("step_time_s", "tokens_per_s_per_gpu", "peak_memory_bytes"),
    SERVING: (
        *("ttft_s", "tpot_s", "output_tokens_per_s_per_gpu"),
        *("ttft_median_s", "e2e_s", "input_tokens_per_s_per_gpu"),
    ),
}
_COLUMNS = {
    TRAINING: RunColumns(
        words=("framework", *_TRAINING_WORDS, "hbm_capacity", "hbm_rate"),
        counts=("gpus", *_TRAINING_COUNTS),
        amounts=_MEASURED[TRAINING],
        required=(*_COMMON, "seq_len", "global_batch"),
        may_be_zero=("fsdp", "zero"),
    ),
    SERVING: RunColumns(
        words=("engine", "weights_dtype", "kv_dtype", "speculative", "load", "overlap", "dispatcher"),
        counts=("gpus", *_SERVING_COUNTS),
        amounts=(*_MEASURED[SERVING], "length_ratio"),
        required=(*_COMMON, "input_tokens"),
    ),
}


@dataclass(frozen=True)
class MeasuredRun:
    """One row of a table. A prediction uses everything except `measured`. `load` is empty for training."""

    run_id: str
    where: str
    system: str
    gpus: int
    shape: ModelShape
    options: Mapping[str, Any]
    settings: Mapping[str, Any]
    measured: Mapping[str, float]
    load: str = ""


def read_runs(path: Path, kind: str) -> list[MeasuredRun]:
    shape_of = cache(lambda name: read_model(name, path.parent))
    with_options = _with_training_options if kind == TRAINING else _with_serving_options

    def run_of(cells: Cells, where: str) -> MeasuredRun:
        shape = shape_of(cells["model"])
        measured = {name: cells[name] for name in _MEASURED[kind] if name in cells}
        run = MeasuredRun(cells["run_id"], where, cells["system"], cells["gpus"], shape, {}, {}, measured)
        return with_options(run, cells)

    return read_run_table(path, _COLUMNS[kind], run_of)


def _named_in(text: str, names: tuple[str, ...]) -> str | None:
    """Return the first of `names` to appear in a cell, so "primus" for "Primus Megatron"."""
    folded = text.lower().replace(" ", "-").replace("tensorrt-llm", "trtllm")
    return min((name for name in names if name in folded), key=folded.index, default=None)


def _with_training_options(run: MeasuredRun, cells: Cells) -> MeasuredRun:
    options = {name: cells[name] for name in (*_TRAINING_COUNTS, *_TRAINING_WORDS) if name in cells}
    options["framework"] = _named_in(cells.get("framework", ""), FRAMEWORKS)
    release = re.search(r"\b\d\d\.\d\d", cells.get("framework", ""))
    if options["framework"] == "megatron" and release and release[0] >= "26.06":
        options["framework"] = "megatron-26.06"  # With experts, it is a third faster than earlier ones.
    if "bridge" in cells.get("framework", "").lower():  # Its performance recipes change Megatron's defaults.
        options.setdefault("gradient_precision", "bf16")
        if options.get("precision") in ("fp8", "mxfp8"):
            options.setdefault("gather_precision", "fp8")
    replicas = run.gpus // (options.get("tp", 1) * options.get("pp", 1) * options.get("cp", 1))
    # Frameworks that give experts a device-mesh axis of their own report the FSDP degree divided by EP.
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


def _with_serving_options(run: MeasuredRun, cells: Cells) -> MeasuredRun:
    if not run.measured:
        raise InputError(f"nothing is measured. Give one of: {', '.join(_MEASURED[SERVING])}.")
    load, shape = choose("load", cells.get("load", "closed"), _LOADS), run.shape
    precision = cells.get("weights_dtype", shape.stored_precision).lower()
    if not 0.5 <= (ratio := cells.get("length_ratio", 1.0)) <= 1:
        raise InputError(f"length_ratio is {ratio:g}. Give a share from 0.5 to 1.")
    # A table's `ep` counts GPUs, as inference engines do. The option `ep` counts replicas of `tp` GPUs.
    tp, expert_gpus = cells.get("tp", 1), cells.get("ep", 1)
    replicas = cells.get("dp_attention", 1) if expert_gpus > 1 else 1
    speculative = choose("speculative", cells.get("speculative", "none"), ("none", "mtp", "eagle"))
    options = {
        "tp": tp,
        "ep": replicas,
        "expert_tp": max(tp * replicas // expert_gpus, 1) if expert_gpus > 1 else None,
        "pp": cells.get("pp"),
        "precision": precision,
        "cache_precision": cells.get("kv_dtype", "fp8" if precision in ("fp8", "fp4") else "bf16"),
        "context": cells["input_tokens"],
        "output_tokens": cells.get("output_tokens"),
        "concurrency": cells.get("concurrency"),
        "length_spread": 2 * (1 - ratio),
        "draft_tokens": 0 if speculative == "none" else 1,
        "overlap": choose("overlap", cells.get("overlap", "no"), ("yes", "no")) == "yes",
        "engine": _named_in(cells.get("engine", ""), ENGINES),
        "dispatcher": cells.get("dispatcher"),
    }
    if "prefill_gpus" in cells and not load.endswith("only"):
        if "decode_gpus" in cells and cells["prefill_gpus"] + cells["decode_gpus"] != run.gpus:
            raise InputError(f"prefill_gpus and decode_gpus must add up to gpus, which is {run.gpus:,}.")
        prefill_expert_gpus = cells.get("prefill_ep") or expert_gpus
        options |= {
            "prefill_gpus": cells["prefill_gpus"],
            "prefill_tp": cells.get("prefill_tp", tp),
            "prefill_ep": cells.get("prefill_dp_attention", replicas) if prefill_expert_gpus > 1 else 1,
        }
    return replace(run, options=options, load=load)
