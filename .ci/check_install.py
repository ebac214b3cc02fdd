"""Install as a stranger would, from a fresh wheel and from a git URL, and use the result elsewhere.

The environment also holds Fabric, the SSH library, which shares a name with this project's source root.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FABRIC_WORKS = (
    "import fabric, rackfabric; assert fabric.Connection and 'site-packages' in rackfabric.__file__"
)


def main(scratch: Path) -> None:
    venv.create(scratch / "env", with_pip=True)
    tools = scratch / "env" / ("Scripts" if os.name == "nt" else "bin")

    def run(tool: str, *words: object) -> str:
        done = subprocess.run([tools / tool, *map(str, words)], cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{tool} {' '.join(map(str, words))} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def use(folder: str) -> None:
        run("python", "-c", FABRIC_WORKS)
        result = json.loads(run("rackfabric", "run", "starter", "--format", "json", "--out", folder))
        assert result["jobs"][0]["end_s"] > 0
        assert (scratch / folder / "timeline.png").read_bytes().startswith(b"\x89PNG")

    run("pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
    [wheel] = scratch.glob("rackfabric-*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0].split("-")[0] for name in packed} == {"rackfabric"}
    sources = {ROOT / "fabric": "fabric/rackfabric", ROOT: "topologies scenarios"}
    for base, folders in sources.items():
        for path in (path for folder in folders.split() for path in (ROOT / folder).rglob("*.*")):
            name = "rackfabric/" + path.relative_to(base).as_posix().removeprefix("rackfabric/")
            assert name in packed or "__pycache__" in name, f"{name} is missing from the wheel"

    run("pip", "install", "--no-compile", "fabric", wheel)
    use("from wheel")
    run("pip", "uninstall", "--yes", "rackfabric")
    run("python", "-c", "from fabric import Connection")
    if (ROOT / ".git").exists():
        run("pip", "install", f"git+{ROOT.as_uri()}")
        use("from git")
    print(f"{wheel.name} installs and runs beside Fabric")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
