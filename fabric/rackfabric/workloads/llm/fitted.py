"""What was fitted to published training and serving runs, beyond the presets' own figures.

`benchmarks/llm_fit.py` writes `fitted.json`.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

FITTED_FILE = Path(__file__).with_name("fitted.json")
UNNAMED = "unnamed"  # a training framework that has no factor of its own


@cache
def fitted() -> dict[str, Any]:
    figures: dict[str, Any] = json.loads(FITTED_FILE.read_text(encoding="utf-8"))
    return figures


def slowness_of(software: str | None, trains_experts: bool = False) -> float:
    """Return a framework's or an engine's factor on the time of kernels, or a typical one's.

    Frameworks differ far more on mixtures of experts than on dense models, so those have their own factors.
    """
    factors = fitted()["slowness with experts" if trains_experts else "slowness"]
    return float(factors.get("typical", 1.0) * factors.get(software, 1.0))
