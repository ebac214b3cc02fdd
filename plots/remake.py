"""Remake this gallery from scenarios/: `python3 do.py gallery [NAMES]`.

Each scenario's first plot is NAME.png, and any others that it lists under `plots` are NAME-PLOT.png.
"""

import sys
from pathlib import Path

from rackfabric.base.files import shipped
from rackfabric.base.files.write import write_bytes, write_text
from rackfabric.present.folder import picture
from rackfabric.present.run import answer_to
from rackfabric.questions.scenario.source import read_scenario

GALLERY = Path(__file__).resolve().parent


def file_names(name: str) -> dict[str, str | None]:
    """Return the pictures of a scenario, and the plot in each; None is its first."""
    listed = read_scenario(name).table.get("plots", [])
    return {f"{name}.png": None} | {f"{name}-{plot}.png": plot for plot in listed[1:]}


def index() -> str:
    page = "# Gallery\n\n`python3 do.py gallery` makes all of this from [scenarios/](../scenarios).\n"
    for name in shipped.names("scenarios"):
        table = read_scenario(name).table
        page += f"\n## {table['title']}\n\n" + (f"{table['finding']}\n\n" if "finding" in table else "")
        page += f"`rackfabric run {name} --out results`\n\n"
        page += "".join(f"![{file.removesuffix('.png')}]({file})\n" for file in file_names(name))
    return page


def main(names: list[str]) -> None:
    for name in names or shipped.names("scenarios"):
        answer, _ = answer_to(read_scenario(name), detailed=True)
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
