"""Remake this gallery from scenarios/: `python3 do.py gallery [NAMES]`.

Each scenario's first plot is NAME.png, and any others that it lists under `plots` are NAME-PLOT.png.
"""

import sys
from pathlib import Path

from rackfabric.cli.run import answer_to
from rackfabric.files import shipped
from rackfabric.files.write import write_bytes
from rackfabric.present.folder import picture
from rackfabric.runs.scenario.source import read_scenario

GALLERY = Path(__file__).resolve().parent


def file_names(name: str) -> dict[str, str | None]:
    """Return the pictures of a scenario, and the plot in each; None is its first."""
    listed = read_scenario(name).table.get("plots", [])
    return {f"{name}.png": None} | {f"{name}-{plot}.png": plot for plot in listed[1:]}


def main(names: list[str]) -> None:
    for name in names or shipped.names("scenarios"):
        answer = answer_to(read_scenario(name), detailed=True)
        for file, plot in file_names(name).items():
            write_bytes(GALLERY / file, picture(answer, plot, "png"))
            print(f"plots/{file}", flush=True)
    wanted = {file for name in shipped.names("scenarios") for file in file_names(name)}
    for stale in GALLERY.glob("*.png"):
        if stale.name not in wanted:
            stale.unlink()


if __name__ == "__main__":
    main(sys.argv[1:])
