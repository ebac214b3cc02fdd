"""Remake this gallery from scenarios/: `python3 do.py gallery [NAMES]`.

Each scenario's first plot is NAME.png, and any others that it lists under `plots` are NAME-PLOT.png.
"""

import sys
from pathlib import Path

from rackfabric.base.files import shipped
from rackfabric.base.files.write import write_bytes, write_text
from rackfabric.questions.scenario.source import read_scenario
from rackfabric.studies.run import run_any
from rackfabric.view.detail import Detail
from rackfabric.view.write import picture

GALLERY = Path(__file__).resolve().parent


def file_names(name: str) -> dict[str, str | None]:
    """Return the pictures of a scenario, and the plot in each; None is its first."""
    listed = read_scenario(name).heading.plots
    return {f"{name}.png": None} | {f"{name}-{plot}.png": plot for plot in listed[1:]}


def index() -> str:
    page = "# Gallery\n\n`python3 do.py gallery` makes all of this from [scenarios/](../scenarios).\n"
    for name in shipped.names("scenarios"):
        heading = read_scenario(name).heading
        page += f"\n## {heading.title}\n\n" + (f"{heading.finding}\n\n" if heading.finding else "")
        page += f"`rackfabric run {name} --out results`\n\n"
        page += "".join(f"![{file.removesuffix('.png')}]({file})\n" for file in file_names(name))
    return page


def main(names: list[str]) -> None:
    for name in names or shipped.names("scenarios"):
        answer = run_any(read_scenario(name), Detail(all_plots=True)).result.answer
        for file, plot in file_names(name).items():
            write_bytes(GALLERY / file, picture(answer, plot, "png"))
            print(f"plots/{file}", flush=True)
    write_text(GALLERY / "README.md", index())
    wanted = {file for name in shipped.names("scenarios") for file in file_names(name)}
    for stale in GALLERY.glob("*.png"):
        if stale.name not in wanted:
            stale.unlink()


if __name__ == "__main__":
    main(sys.argv[1:])
