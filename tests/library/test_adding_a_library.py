"""A new library is one file, with no edit elsewhere. These tests add one to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RINGS_ONLY = '''
"""A library that has only rings, takes 1 ms to launch, and reaches half of each link's rate."""

from rackfabric.library.interface import Form, Library
from rackfabric.library.timing import Efficiency, Mode


class RingsOnly(Library):
    def offers(self, form: Form) -> bool:
        return form.algorithm == "ring"

    def cost(self, form: Form, protocol: str, in_graph: bool = False) -> Mode:
        return Mode(protocol, Efficiency(scale_up=0.5, scale_out=0.5), launch_s=1e-3)


LIBRARY = RingsOnly
'''


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    for folder in ("fabric", "topologies"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (checkout / "fabric/rackfabric/library/backends/rings_only.py").write_text(RINGS_ONLY)

    def run(options):
        command = f"rackfabric bench all-reduce --ranks 8 --size 3.6GB --set scale_up.latency=0 {options}"
        return subprocess.run(
            [sys.executable, "-m", *command.split(), "--format", "json"],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout / "fabric")},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    "options", ["--set library.algorithms=rings-only", "--software today --set library.today=rings_only"]
)
def test_settings_can_name_the_new_library(bench, options):
    done = bench(options)
    assert done.returncode == 0, done.stderr
    [result] = json.loads(done.stdout)["results"]
    assert (result["algorithm"], result["software"]) == ("ring", "today")
    # Each of 8 ranks sends 2 x 7/8 x 3.6 GB, at half of 1.8 TB/s.
    assert result["time_s"] == pytest.approx(1e-3 + 2 * 7 / 8 * 3.6e9 / 0.9e12, rel=1e-9)


def test_a_misspelt_library_is_refused_with_the_new_name(bench):
    done = bench("--set library.algorithms=ring-only")
    assert done.returncode == 2
    assert "rings_only" in done.stderr
