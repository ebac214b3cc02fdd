"""Predictions against measured training or serving runs as an answer."""

from dataclasses import asdict
from pathlib import Path

from rackfabric.calibration.model_runs import ModelValidation
from rackfabric.present.answer import Answer, Table, counted, drawn_by
from rackfabric.results import source_of

FIGURE_NAMES = {
    "step_time_s": "step time",
    "tpot_s": "time per token",
    "output_tokens_per_s_per_gpu": "tokens a second",
    "ttft_s": "time to first token",
    "input_tokens_per_s_per_gpu": "prefill tokens a second",
    "peak_memory_bytes": "peak memory",
}
_WORST_SHOWN = 8


def model_validation_answer(validation: ModelValidation) -> Answer:
    table: Path | None = source_of(validation)
    title = f"Predictions against {table.name if table else f'{validation.kind} runs'}"
    scores, points = validation.scores, validation.points
    medians = [
        f"{score.median_error:.1%} in {name}" + f" ({score.models})" * (score.models != "all")
        for figure, name in list(FIGURE_NAMES.items())[:4]
        for score in scores
        if score.figure == figure
    ] or [f"{score.median_error:.1%} in {score.figure}" for score in scores]
    runs, overfull = {p.run_id for p in points}, {p.run_id for p in points if not p.fits}
    worst = sorted((p for p in points if p.figure in list(FIGURE_NAMES)[:3]), key=lambda p: -abs(p.error))
    return Answer(
        title=title,
        finding=f"Over {counted(len(runs), 'run')}, the median error is {', '.join(medians)}."
        + f" {len(overfull):,} are predicted not to fit in HBM, and are timed as if they did."
        * bool(overfull),
        data={"kind": validation.kind, "scores": list(map(asdict, scores)), "points": validation.rows},
        rows=validation.rows,
        tables=[
            Table(
                "Error, as predicted / measured - 1",
                ["figure", "models", "runs", "median", "p90", "bias"],
                [
                    [
                        s.figure,
                        s.models,
                        str(s.runs),
                        f"{s.median_error:.1%}",
                        f"{s.p90_error:.0%}",
                        f"{s.median_bias:+.1%}",
                    ]
                    for s in scores
                ],
            ),
            Table(
                "The worst",
                ["run", "figure", "measured", "predicted", "error"],
                [
                    [p.run_id, p.figure, f"{p.measured:,.4g}", f"{p.predicted:,.4g}", f"{p.error:+.0%}"]
                    for p in worst[:_WORST_SHOWN]
                ],
            ),
        ],
        figures={"accuracy": drawn_by("llm", "accuracy", validation, FIGURE_NAMES, title)},
        clusters=validation._clusters,
    )
