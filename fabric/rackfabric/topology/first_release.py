"""Keep a preset that the first release calibrated as it was inside one domain.

Such a file holds only the figures that its logs moved. They were fitted on top of that release's presets,
and without the mechanisms that came later, so they mean the same only on the same ground.
"""

import csv
from collections.abc import Mapping
from pathlib import Path

_FIGURES = Path(__file__).with_name("first_release.csv")
LATER_MECHANISMS = (
    "library.ll128_efficiency",
    *(f"library.direct_{name}_limit" for name in ("all_reduce", "all_gather", "reduce_scatter")),
)


def figures_beneath(preset: str, own: Mapping[str, object]) -> dict[str, float | str]:
    """Return that release's figures of `preset` if it calibrated the file with these `own` values."""
    is_calibrated = str(own.get("description", "")).startswith(f"{preset}, fitted to ")
    if not is_calibrated or "library.calibrated_ranks" in own:  # Every later calibration has this key.
        return {}
    rows = {
        row.pop("preset"): row for row in csv.DictReader(_FIGURES.read_text(encoding="utf-8").splitlines())
    }
    return {key: text if " " in text else float(text) for key, text in rows.get(preset, {}).items() if text}
