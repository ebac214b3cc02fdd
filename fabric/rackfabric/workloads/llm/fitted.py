"""What was fitted to published training and serving runs, and the error bands that follow from the fit.

`benchmarks/llm_fit.py` writes `fitted.json`. The GPUs' own fitted efficiencies are in their presets.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

FITTED_FILE = Path(__file__).with_name("fitted.json")
UNNAMED = "unnamed"  # stands for the training framework when the user names none


@cache
def fitted() -> dict[str, Any]:
    figures: dict[str, Any] = json.loads(FITTED_FILE.read_text(encoding="utf-8"))
    return figures


def slowness_of(software: str | None, trains_experts: bool = False) -> float:
    """Return the factor on kernel times of a training framework or an inference engine.

    Frameworks differ far more on mixtures of experts than on dense models, so each has a factor for both.
    """
    factors = fitted()["slowness with experts" if trains_experts else "slowness"]
    return float(factors.get("typical", 1.0) * factors.get(software, 1.0))
