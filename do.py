"""Use rackfabric from a clone, with nothing installed but Python 3.11 or newer.

    python3 do.py test [PYTEST ARGUMENTS]   run the tests
    python3 do.py test --quick              run a subset of about a minute
    python3 do.py check                     run ruff, mypy and import-linter
    python3 do.py tables                    rewrite the manual's tables of options
    python3 do.py gallery [NAMES]           remake the pictures in plots/
    python3 do.py ANYTHING ELSE             run `rackfabric ANYTHING ELSE`

The first use makes a virtual environment in .venv and installs into it.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TOOLS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(TOOLS / "python")


def set_up(extra: str) -> None:
    """Install the project with an optional extra, unless that was done for this pyproject.toml and folder."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = VENV / f"installed-{extra or 'base'}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Setting up {VENV} (once; a minute or two)", file=sys.stderr)
    if not any(TOOLS.glob("pip*")):
        try:
            venv.create(VENV, with_pip=True)
        except (subprocess.CalledProcessError, SystemExit):
            sys.exit(
                "Python could not make a virtual environment. On Debian or Ubuntu, install python3-venv."
            )
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable"]
    if subprocess.call([*install, f".[{extra}]" if extra else "."], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script may be started by any Python
        sys.exit(f"rackfabric needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    task, *rest = arguments or ["--help"]
    if task == "test":
        set_up("test")
        if rest in ([], ["--quick"]):
            rest += ["-q", "-n", "auto", "--maxprocesses", "4"]
        return subprocess.call([PYTHON, "-m", "pytest", *rest], cwd=ROOT)
    if task == "check":
        set_up("dev")
        checks = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
        return max(subprocess.call([str(TOOLS / tool), *words], cwd=ROOT) for tool, *words in checks)
    if task == "tables":
        set_up("test")
        return subprocess.call([PYTHON, str(ROOT / "tests" / "test_docs.py")])
    set_up("")
    if task == "gallery":
        return subprocess.call([PYTHON, str(ROOT / "plots" / "remake.py"), *rest])
    return subprocess.call([PYTHON, "-m", "rackfabric", task, *rest])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
