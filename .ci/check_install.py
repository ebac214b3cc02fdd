"""Install as a stranger would, from a fresh wheel and from a git URL, and use the result elsewhere.

Each dependency is held at the lower bound that pyproject.toml gives it, while theirs are the newest; the
test suite covers the newest of all. The environment also holds Fabric, the SSH library, which shares a
name with this project's source root.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
FABRIC_WORKS = (
    "import fabric, rackfabric; assert fabric.Connection and 'site-packages' in rackfabric.__file__"
)
FINDS_CACHE_FOLDERS = """
import platformdirs
from rackfabric.studies.runner import cache_file
assert cache_file("study").parent.is_dir()
assert platformdirs.RuntimeDirWarning  # Releases without it do not check that the runtime folder is private.
"""
KEEPS_COMMENTS = """
from pathlib import Path
from rackfabric.calibration.refit import write_presets
write_presets({"h100": {}}, Path("presets"))
"""
CHAKRA_TRACE = (
    b"\x07\x0a\x050.0.4\x06\x08\x01\x18\x04\x38\x64"  # A header, and a node that computes for 100 us.
)
STUDY = """
cluster = { racks = 2 }
job = [{ steps = [{ collective = "all-to-all", size = "1 GB" }] }]
vary = { "scale_out.nics_per_gpu" = [1, 2] }
"""


class Environment:
    """A new virtual environment, whose tools run in `folder`, away from the checkout."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder / "env", with_pip=True)
        self.folder = folder
        self._tools = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        # The first could import the checkout, and the second would compile each library for each command.
        unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        self._variables = {name: value for name, value in os.environ.items() if name not in unwanted}

    def run(self, tool: str, *words: object, status: int = 0, **variables: str) -> str:
        """Return a tool's output, or its complaint where `status` says that it should fail."""
        done = subprocess.run(
            [self._tools / tool, *map(str, words)],
            cwd=self.folder,
            env=self._variables | variables,
            capture_output=True,
            text=True,
        )
        if done.returncode != status:
            command = " ".join(map(str, (tool, *words)))
            sys.exit(f"{command} exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
        return done.stderr if status else done.stdout

    def rackfabric(self, command: str, status: int = 0, **variables: str) -> str:
        return self.run("rackfabric", *command.split(), status=status, **variables)


def lowest_versions() -> list[str]:
    """Return each requirement of a user's installation, pinned to its lower bound."""
    if PROJECT["requires-python"] != f">={sys.version_info.major}.{sys.version_info.minor}":
        print("Lower bounds are not checked: old releases have wheels only for the oldest supported Python.")
        return []
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dask"]
    for requirement in requirements:
        assert ">=" in requirement, f"{requirement} has no lower bound in pyproject.toml"
    return [requirement.replace(">=", "==") for requirement in requirements]


def build_wheel(env: Environment) -> Path:
    env.run("pip", "wheel", "--no-deps", "--wheel-dir", env.folder, ROOT)
    [wheel] = env.folder.glob("rackfabric-*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0].split("-")[0] for name in packed} == {"rackfabric"}
    sources = {ROOT / "fabric": "fabric/rackfabric", ROOT: "topologies scenarios"}
    for base, folders in sources.items():
        for path in (path for folder in folders.split() for path in (ROOT / folder).rglob("*.*")):
            name = "rackfabric/" + path.relative_to(base).as_posix().removeprefix("rackfabric/")
            assert name in packed or "__pycache__" in name, f"{name} is missing from the wheel"
    return wheel


def run_a_scenario(env: Environment, out: str) -> None:
    env.run("python", "-c", FABRIC_WORKS)
    result = json.loads(env.run("rackfabric", "run", "starter", "--format", "json", "--out", out))
    assert result["jobs"][0]["end_s"] > 0
    assert (env.folder / out / "timeline.png").read_bytes().startswith(b"\x89PNG")


def use_every_dependency(env: Environment) -> None:
    """Use what `run_a_scenario` does not. That needs NumPy, SciPy, matplotlib, lazy-loader and filelock."""
    # typer
    assert "bench" in env.rackfabric("--help")
    assert "--racks" in env.rackfabric("bench --help")
    assert "Missing argument" in env.rackfabric("bench", status=2)
    assert "No such option" in env.rackfabric("bench all-reduce --rakcs 2", status=2)
    typed = {"COMP_WORDS": "rackfabric bench -t hel", "COMP_CWORD": "3"}
    assert env.rackfabric("", _RACKFABRIC_COMPLETE="complete_bash", **typed).split() == ["helios"]

    # pydantic
    assert "nics_per_gpu" in env.rackfabric("describe --set scale_out.nics_per_gpu=many", status=2)

    # rich
    assert "all-reduce" in env.rackfabric("bench all-reduce --size 1GB")
    assert "tokens" in env.rackfabric("train llama-3.1-70b").lower()

    # networkx writes and reads the graph, and numba compiles the search that routes it.
    env.rackfabric("describe -t h100 --racks 2 --graphml cluster.graphml")
    env.rackfabric("bench all-to-all --size 1GB -t cluster.graphml", NUMBA_CACHE_DIR="compiled")
    assert any((env.folder / "compiled").rglob("*.nbi")), "numba compiled nothing"

    # charset-normalizer
    (env.folder / "wide.toml").write_text('extends = "helios"\nrack.gpus = 16\n', encoding="utf-16")
    assert json.loads(env.rackfabric("describe -t wide.toml --racks 1 --format json"))["gpus"] == 16

    # protobuf
    (env.folder / "compute.et").write_bytes(CHAKRA_TRACE)
    assert json.loads(env.rackfabric("replay compute.et --recorded-ranks 2 --format json"))["predicted_s"] > 0

    # msgspec
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 100}
    (env.folder / "kernel.json").write_text(json.dumps({"traceEvents": [kernel, kernel]}))
    assert "takes" in env.rackfabric("replay kernel.json --recorded-ranks 2")

    # python-dateutil
    (env.folder / "dated.csv").write_text("src,dst,bytes,start\n0,1,10,1 May 2024 10:00\n")
    (env.folder / "dated.toml").write_text('job = [{ steps = [{ traffic = "dated.csv" }] }]')
    env.rackfabric("run dated.toml")

    # platformdirs
    env.run("python", "-c", FINDS_CACHE_FOLDERS, XDG_CACHE_HOME=str(env.folder / "cache"))

    # tomlkit
    env.run("python", "-c", KEEPS_COMMENTS)
    shipped, written = (folder / "h100.toml" for folder in (ROOT / "topologies", env.folder / "presets"))
    assert written.read_text(encoding="utf-8") == shipped.read_text(encoding="utf-8")

    # SciPy fits the figures, and tomli-w writes them.
    env.rackfabric(f"calibrate {write_log(env)} -o fitted.toml")
    env.rackfabric("describe -t fitted.toml")

    # Worker processes, and then Dask, through the test that sets up a scheduler on loopback.
    (env.folder / "study.toml").write_text(STUDY)
    rows = json.loads(env.rackfabric("sweep study.toml --workers 2 --format json --out study"))["rows"]
    assert [row["status"] for row in rows] == ["ok", "ok"]
    tests = env.run("pytest", ROOT / "tests" / "studies", "-k", "test_dask", "-p", "no:cacheprovider")
    assert "skipped" not in tests, tests


def write_log(env: Environment) -> str:
    """Write a short log of nccl-tests, and return its name."""
    lines = ["# Collective test starting: sendrecv_perf", "# Using devices"]
    lines += [f"#  Rank {k} Group 0 Pid {k + 7} on host device {k} [0x1{k}] NVIDIA H100" for k in range(2)]
    lines.append("# size count type redop root time algbw busbw #wrong")
    for size in (2**10, 2**20, 2**26, 2**28, 2**30):
        time_us = 30 + size / 2e5
        rate = size / time_us / 1e3
        lines.append(f"{size} {size // 4} float none -1 {time_us:.2f} {rate:.2f} {rate:.2f} 0")
    (env.folder / "sendrecv.log").write_text("\n".join(lines) + "\n")
    return "sendrecv.log"


def run_the_manuals_examples(env: Environment) -> None:
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert examples, "docs/python.md has no examples"
    for number, code in enumerate(examples, start=1):
        script = env.folder / f"example_{number}_of_python_md.py"
        script.write_text(code, encoding="utf-8")
        env.run("python", script)


def main(scratch: Path) -> None:
    env = Environment(scratch)
    wheel = build_wheel(env)
    pins = lowest_versions()
    env.run("pip", "install", "--no-compile", "fabric", f"{wheel}[test]", *pins)
    run_a_scenario(env, "from wheel")
    use_every_dependency(env)
    run_the_manuals_examples(env)

    env.run("pip", "uninstall", "--yes", "rackfabric")
    env.run("python", "-c", "from fabric import Connection")
    if (ROOT / ".git").exists():
        env.run("pip", "install", f"git+{ROOT.as_uri()}")
        run_a_scenario(env, "from git")
    print(f"{wheel.name} installs and runs beside Fabric, with {', '.join(pins) or 'the newest releases'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
