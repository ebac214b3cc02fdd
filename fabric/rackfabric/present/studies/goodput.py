"""What a run over time adds to the answer about failures."""

from collections.abc import Sequence

from rackfabric.base.units import format_time
from rackfabric.present.answer import Table, counted
from rackfabric.present.studies.shared import Column, axis_columns, figure_columns, named, table_of
from rackfabric.results import Row
from rackfabric.studies.failures.resilience import failure_table
from rackfabric.studies.study import Study

USES = {
    "goodput": "useful",
    "slowed_share": "slowed",
    "checkpoints_share": "checkpoints",
    "lost_share": "lost work",
    "restarting_share": "restarts",
    "waiting_share": "waiting for parts",
}


def _rough_time(time_s: float) -> str:
    unit_s = 3600 if time_s >= 7200 else 60 if time_s >= 120 else 1
    return format_time(float(f"{time_s / unit_s:.2g}") * unit_s)


def _best_spares(row: Row) -> str:
    gpus, racks = row["best_spare_gpus_a_rack"], row["best_spare_racks"]
    parts = [f"{counted(gpus, 'GPU')} in each rack"] * bool(gpus) + [counted(racks, "whole rack")] * bool(
        racks
    )
    return " and ".join(parts) or "none"


def goodput_tables(study: Study, ran: Sequence[Row]) -> list[Table]:
    keys, known = axis_columns(study.axes), figure_columns(study.prices)
    run = [
        Column("goodput", "goodput", "{:.1%}".format),
        Column("interruptions", "interruptions", "{:,.1f}".format),
        Column("best_checkpoint_interval_s", "best interval", _rough_time),
        Column("spare_gpus", "spare GPUs", "{:,}".format),
        Column("spares", "spares that pay"),
        *(known[key] for key in ("cost_per_million_tokens", "training_days")),
    ]
    shares = [Column(key, words, "{:.1%}".format) for key, words in USES.items()]
    return [
        table_of(
            f"A run of {format_time(failure_table(study).duration or 0)}",
            keys + run,
            [row | {"spares": _best_spares(row)} for row in ran],
        ),
        table_of("Where the time goes", keys + shares, ran),
    ]


def best_design(ran: Sequence[Row]) -> Row:
    """Return the design with the cheapest tokens or, with no model, the most useful GPUs."""
    if all(row.get("cost_per_million_tokens") for row in ran):
        return min(ran, key=lambda row: row["cost_per_million_tokens"])
    return max(ran, key=lambda row: row["goodput"] / (1 + row["spare_gpus"] / row["gpus_in_use"]))


def goodput_finding(study: Study, ran: Sequence[Row]) -> str:
    row = best_design(ran)
    whose = f"In the best design ({named(row, study.axes)}), " if len(ran) > 1 else "Over the run, "
    return (
        f"{whose}{row['goodput']:.1%} of the time is useful, with about {row['interruptions']:,.0f} "
        "interruptions. "
        f"The best checkpoint interval is {_rough_time(row['best_checkpoint_interval_s'])}. "
        f"Spares that pay for themselves: {_best_spares(row)}."
    )


def goodput_notes(study: Study, ran: Sequence[Row]) -> list[str]:
    table, notes = failure_table(study), []
    if any(row.get("fits") is False for row in ran):
        notes.append(
            "The model does not fit in HBM in some designs, so they have no tokens and no cost for them."
        )
    if any(row["waiting_share"] > 0.05 for row in ran):
        notes.append(
            "With too few spares, the job waits for repairs. Give it fewer `ranks` than there are GPUs."
        )
    if assumed := [key for key in ("checkpoint_write", "restart") if key not in table.model_fields_set]:
        times = " and ".join(f"{key} = {format_time(getattr(table, key))}" for key in assumed)
        notes.append(f"Assumed: {times}. Set your own in [resilience].")
    return notes
