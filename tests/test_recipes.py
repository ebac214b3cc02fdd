"""The recipes of docs/extend.md work as written, on a copy of the package."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rackfabric.base.units import format_time

ROOT = Path(__file__).resolve().parents[1]
ADDING = (ROOT / "docs/extend.md").read_text()
RECIPES = dict(recipe.split("\n", 1) for recipe in ADDING.split("\n## ")[1:])
PROSE_AND_BLOCK = re.compile(r"(.*?)^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)

SECONDS_BY_HAND = {
    "A system": 3.6e9 / (36 * 100e9),
    "An algorithm": 3 * 1.8e9 / (36 * 50e9),  # 8 ranks are 3 doublings
    "A library": 1e-3 + 2 * 7 / 8 * 3.6e9 / 0.9e12,
    "A routing policy": 3.375e9 / ((33 + 3 * 0.5**2) * 50e9),
}


@pytest.fixture
def checkout(tmp_path):
    for folder in ("fabric", "topologies"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def follow(recipe, checkout):
    """Make the changes that a recipe asks for. Return its commands, and what it says that they print."""
    shown = {}
    for wrapped, language, block in PROSE_AND_BLOCK.findall(recipe):
        prose = " ".join(wrapped.split())
        if new_file := re.search(r"Save it as `(.+?)`", prose):
            with (checkout / new_file[1]).open("x") as file:
                file.write(block)
        elif entry := re.search(r"Add this entry to `(\w+)` in `(.+?)`", prose):
            add_entry(checkout / entry[2], entry[1], block)
        else:
            assert language in ("sh", "text"), f"The recipe does not say where this goes:\n{block}"
            shown[language] = block.strip()
    return shown["sh"].splitlines(), shown["text"]


def add_entry(path, table, entry):
    source = path.read_text()
    literal = re.search(rf"^{table} = \{{[^}}]*?(?=,?\s*\}})", source, re.MULTILINE)
    assert literal, f"{path.name} has no dict named {table}"
    path.write_text(f"{source[: literal.end()]}, {entry.strip().rstrip(',')}{source[literal.end() :]}")


def results_of(command, checkout):
    done = subprocess.run(
        [sys.executable, "-m", *shlex.split(command), "--format", "json"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout / "fabric")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"]


@pytest.mark.parametrize("title", RECIPES)
@pytest.mark.slow
def test_a_recipe_gives_the_time_that_hand_arithmetic_gives(title, checkout):
    commands, printed = follow(RECIPES[title], checkout)
    for command in commands:
        [result] = results_of(command, checkout)
        assert result["time_s"] == pytest.approx(SECONDS_BY_HAND[title], rel=1e-9)
        assert f"takes {format_time(result['time_s'])} with {result['algorithm']}".startswith(printed)


@pytest.mark.slow
def test_the_routing_recipe_also_works_between_racks(checkout):
    follow(RECIPES["A routing policy"].replace("SCALE_UP_POLICIES", "SCALE_OUT_POLICIES"), checkout)
    command = "rackfabric bench send-recv --racks 2 --ranks 2 --size 2.25GB --ideal"
    [result] = results_of(
        f"{command} --set routing.scale_out=cautious --degrade rack0/gpu0/nic0=0.5", checkout
    )
    # Two NICs of weight 1 fill at 100 GB/s each, while the slow one has a weight of 0.25.
    assert result["time_s"] == pytest.approx(2.25e9 / ((2 + 0.5**2) * 100e9), rel=1e-9)


@pytest.mark.slow
def test_a_new_library_can_be_a_presets_software_of_today(checkout):
    [command], _ = follow(RECIPES["A library"], checkout)
    as_today = command.replace("--set library.algorithms=", "--software today --set library.today=")
    [result] = results_of(as_today, checkout)
    assert result["time_s"] == pytest.approx(SECONDS_BY_HAND["A library"], rel=1e-9)
