"""Tables of measurements: collective times, and training and serving runs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools
from rackfabric.base.errors import InputError, choose, collecting_notes, located
from rackfabric.base.files.table import Columns, CsvTable, find_header, read_table
from rackfabric.base.files.text import read_text
from rackfabric.calibration.sweeps import MeasuredSweep, Setup, is_scored
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.formats.logs.environment import forced_in
from rackfabric.topology.software import library_version
from rackfabric.topology.transports import TRANSPORTS
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import ENGINES, FRAMEWORKS

PUBLISHED = Path(__file__).parent / "data" / "sweeps.csv"
_SOURCES = PUBLISHED.with_name("sources.csv")
_NIC_RATE = "scale_out_gbps_per_gpu"
_SWEEP_COLUMNS = {  # Each has the other names by which a table may call it.
    "sweep_id": ("sweep",),
    "system": ("topology", "preset"),
    "domains": ("racks", "nodes"),
    "ranks": (),
    _NIC_RATE: (),
    "collective": (),
    "bytes": ("size", "size_bytes"),
    "time_us": ("time_µs",),
    "forced_env": (),
    "transport": (),
    "library_version": (),
}


def read_sweeps(path: str | Path = PUBLISHED) -> list[MeasuredSweep]:
    """Return a table's rows grouped by sweep and set-up, in order of first appearance."""
    table = read_table(
        path, _SWEEP_COLUMNS, optional=(_NIC_RATE, "forced_env", "transport", "library_version")
    )
    if len(table) > limits.MAX_MEASUREMENTS:
        raise InputError(f"{path}: {len(table):,} rows; the limit is {limits.MAX_MEASUREMENTS:,}. Split it.")
    size_bytes, time_us = table.sizes("bytes"), table.numbers("time_us")
    domains, ranks = table.integers("domains"), table.integers("ranks")
    gbps = table.numbers(_NIC_RATE, empty=0.0)
    names, systems = table.text("sweep_id"), table.text("system")
    _require(table, "sweep_id", np.array(names) != "", "name the sweep")
    _require(table, "system", np.array(systems) != "", "name a preset or a topology file")
    collectives = _checked(table, "collective", _collective)
    transports = _checked(table, "transport", lambda cell: cell and choose("transport", cell, TRANSPORTS))
    versions = _checked(table, "library_version", lambda cell: cell and library_version(cell))
    scored = is_scored(np.array(collectives), ranks, size_bytes)
    _require(table, "time_us", (time_us > 0) | (~scored & (time_us == 0)), "give a time above zero")
    _require(table, "domains", domains >= 1, "give 1 or more")
    _require(table, "ranks", ranks >= domains, "give at least one for each domain")
    needs_no_rate = (np.array(table.text(_NIC_RATE)) == "") | (domains == 1)
    _require(table, _NIC_RATE, (gbps > 0) | needs_no_rate, "give a rate above zero, or nothing")
    if not scored.any():
        raise InputError(
            f"{path}: every size is zero or on one rank, so there is nothing to score. Add other rows."
        )

    forced = list(map(cache(forced_in), table.text("forced_env")))
    rows_of_sweep: dict[tuple[str, Setup], list[int]] = {}
    for row, collective in enumerate(collectives):
        rate = float(gbps[row]) if domains[row] > 1 and gbps[row] else None
        setup = Setup(
            *(systems[row], int(domains[row]), int(ranks[row]), collective, rate),
            forced=forced[row],
            transport=transports[row],
            library_version=versions[row],
        )
        rows_of_sweep.setdefault((names[row], setup), []).append(row)
    return [
        MeasuredSweep(table.where(rows[0]), setup, size_bytes[rows], time_us[rows] / 1e6, name, tuple(rows))
        for (name, setup), rows in rows_of_sweep.items()
    ]


def publishers() -> dict[str, str]:
    """Return who published each sweep of the shipped table."""
    return _about_sweeps("publisher")


def sick_sweeps() -> dict[str, str]:
    """Return the shipped sweeps that other measurements show to be sick, each with that evidence."""
    return {name: reason for name, reason in _about_sweeps("sick").items() if reason}


def _about_sweeps(column: str) -> dict[str, str]:
    with collecting_notes():  # The file has more columns, which need no note that they are unused.
        table = read_table(_SOURCES, {"sweep_id": (), column: ()})
    return dict(zip(table.text("sweep_id"), table.text(column), strict=True))


def _collective(cell: str) -> str:
    return choose("collective", cell.lower().removesuffix("_perf"), COLLECTIVES)


def _checked(table: CsvTable, column: str, read: Callable[[str], str]) -> list[str]:
    """Return a column's cells as `read` gives them. It sees each distinct cell once."""
    cells = table.text(column)
    known: dict[str, str] = {}
    for row, cell in enumerate(cells):
        if cell not in known:
            with located(table.where(row)):
                known[cell] = read(cell)
    return [known[cell] for cell in cells]


def _require(table: CsvTable, column: str, is_valid: Bools, advice: str) -> None:
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise InputError(f"{table.where(row, column)}: {advice}, not {table.text(column)[row][:40]!r}.")


TRAINING, SERVING = "training", "serving"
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
_MAY_BE_ZERO = ("fsdp", "zero")


class _RunColumns(NamedTuple):
    """The columns of one kind of table. `counts` are whole numbers, and `measured` and `shares` any."""

    required: tuple[str, ...]
    counts: tuple[str, ...]
    measured: tuple[str, ...]
    words: tuple[str, ...]
    shares: tuple[str, ...] = ()

    @property
    def all(self) -> Columns:
        return {name: () for names in self for name in names}


_COLUMNS = {
    TRAINING: _RunColumns(
        required=(*_COMMON, "seq_len", "global_batch"),
        counts=("gpus", *_TRAINING_COUNTS),
        measured=("step_time_s", "tokens_per_s_per_gpu", "peak_memory_bytes"),
        words=("framework", *_TRAINING_WORDS, "hbm_capacity", "hbm_rate"),
    ),
    SERVING: _RunColumns(
        required=(*_COMMON, "input_tokens"),
        counts=("gpus", *_SERVING_COUNTS),
        measured=(
            *("ttft_s", "tpot_s", "output_tokens_per_s_per_gpu"),
            *("ttft_median_s", "e2e_s", "input_tokens_per_s_per_gpu"),
        ),
        words=("engine", "weights_dtype", "kv_dtype", "speculative", "load", "overlap", "dispatcher"),
        shares=("length_ratio",),
    ),
}
# A column that only one kind of table has.
_KIND_OF_COLUMN = {"seq_len": TRAINING, "global_batch": TRAINING, "input_tokens": SERVING, "tpot_s": SERVING}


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


def kind_of_table(path: Path) -> str | None:
    """Return TRAINING or SERVING by a table's columns, or None for any other table."""
    header = find_header(read_text(path), path, dict.fromkeys((*_COMMON, *_KIND_OF_COLUMN), ()))
    return next((kind for name, kind in _KIND_OF_COLUMN.items() if header and name in header.positions), None)


def read_runs(path: Path, kind: str) -> list[MeasuredRun]:
    columns = _COLUMNS[kind]
    table = read_table(path, columns.all, columns.all.keys() - columns.required)
    if len(table) > limits.MAX_MODEL_RUNS:
        raise InputError(f"{path}: {len(table):,} rows; the limit is {limits.MAX_MODEL_RUNS:,}. Split it.")
    shape_of, runs = cache(lambda name: read_model(name, path.parent)), []
    with_options = _with_training_options if kind == TRAINING else _with_serving_options
    for row, cells in enumerate(_filled_cells(table, columns)):
        with located(where := table.where(row)):
            _check_cells(cells, columns)
            shape = shape_of(cells["model"])
            measured = {name: cells[name] for name in columns.measured if name in cells}
            run = MeasuredRun(cells["run_id"], where, cells["system"], cells["gpus"], shape, {}, {}, measured)
            runs.append(with_options(run, cells))
            if not measured:
                raise InputError(f"nothing is measured. Give one of: {', '.join(columns.measured)}.")
    return runs


def _filled_cells(table: CsvTable, columns: _RunColumns) -> list[dict[str, Any]]:
    """Return each row's cells that are not empty, by their columns."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in columns.all:
        values: list[Any] = table.text(name)
        if name in columns.counts:
            values = table.integers(name, empty=0).tolist()
        elif name in (*columns.measured, *columns.shares):
            values = table.numbers(name, empty=0.0).tolist()
        for cells, text, value in zip(rows, table.text(name), values, strict=True):
            if text:
                cells[name] = value
    return rows


def _check_cells(cells: Mapping[str, Any], columns: _RunColumns) -> None:
    for name in columns.required:
        if name not in cells:
            raise InputError(f"{name} is empty. Fill it in.")
    for name, value in cells.items():
        if not isinstance(value, str) and (value < 0 or (value == 0 and name not in _MAY_BE_ZERO)):
            raise InputError(f"{name} must be above zero. If it is not known, leave it empty.")


def _named_in(text: str, names: tuple[str, ...]) -> str | None:
    """Return the first of `names` to appear in a cell, so "primus" for "Primus Megatron"."""
    folded = text.lower().replace(" ", "-").replace("tensorrt-llm", "trtllm")
    return min((name for name in names if name in folded), key=folded.index, default=None)


def _with_training_options(run: MeasuredRun, cells: dict[str, Any]) -> MeasuredRun:
    options = {name: cells[name] for name in (*_TRAINING_COUNTS, *_TRAINING_WORDS) if name in cells}
    options["framework"] = _named_in(cells.get("framework", ""), FRAMEWORKS)
    release = re.search(r"\b\d\d\.\d\d", cells.get("framework", ""))
    if options["framework"] == "megatron" and release and release[0] >= "26.06":
        options["framework"] = "megatron-26.06"  # With experts, it is a third faster than earlier ones.
    if "bridge" in cells.get("framework", "").lower():  # Its performance recipes change Megatron's defaults.
        options = {"gradient_precision": "bf16", "gather_precision": "fp8"} | options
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


def _with_serving_options(run: MeasuredRun, cells: dict[str, Any]) -> MeasuredRun:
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
        prefill_expert_gpus = cells.get("prefill_ep", expert_gpus)
        options |= {
            "prefill_gpus": cells["prefill_gpus"],
            "prefill_tp": cells.get("prefill_tp", tp),
            "prefill_ep": cells.get("prefill_dp_attention", replicas) if prefill_expert_gpus > 1 else 1,
        }
    return replace(run, options=options, load=load)
