"""A cross-check against SimGrid, where it is installed."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from rackfabric.solver import batch, few_links
from solver.fraction_solver import random_case

PEER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "solver" / "simgrid_peer.py"))


@pytest.mark.parametrize("most_links", [0, few_links.MOST_LINKS])
def test_simgrid_finds_the_same_finish_times(most_links, monkeypatch):
    monkeypatch.setattr(few_links, "MOST_LINKS", most_links)
    if not PEER["simgrid_version"]():
        pytest.skip("SimGrid 4.1 is not installed: see benchmarks/README.md")
    for seed in range(4):
        usage, capacity, size, _ = random_case("ties", seed, 30, 300)
        size = np.random.default_rng(seed).integers(1, 10**seed + 1, len(size)) * 1e6
        expected, _ = PEER["simgrid_finish_times"](usage, capacity * 1e9, size, 60)
        ours = batch.solve_compiled(usage, capacity * 1e9, size, 0 * size)
        assert ours == pytest.approx(expected, rel=1e-9, abs=0)
