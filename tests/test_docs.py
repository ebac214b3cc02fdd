"""The manual's commands and examples run, and give what it says.

Run as a script, which `python3 do.py tables` does, this file rewrites the manual's tables of options.
"""

import ast
import doctest
import inspect
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import rackfabric
from rackfabric.base.files import shipped
from rackfabric.base.options import BenchOptions, PricedStudyOptions, declared_in, flags_of
from rackfabric.cli.flags import ClusterFlags
from rackfabric.cli.output import OutputFlags
from rackfabric.jobs.job import TransferOptions
from rackfabric.view.result import Showable
from rackfabric.workloads.options import (
    ExpertShapeOptions,
    LoadOptions,
    PlacementOptions,
    ReplayOptions,
    SearchOptions,
    ServeOptions,
    TrainOptions,
)
from rackfabric.workloads.queue.options import QueueOptions

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "plots" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
RUN_AS_WRITTEN = ("README.md", "docs/tutorial.md", "docs/model.md", "docs/accept.md")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OPTION_TABLE = re.compile(
    r"^(<!-- (Flags|Keywords) of ([\w, ]+), written by `python3 do.py tables` -->\n)"
    r".*?^(<!-- End of the table -->)",
    re.MULTILINE | re.DOTALL,
)
DEFINITIONS = {
    definition.__name__: definition
    for definition in (
        *(ClusterFlags, BenchOptions, OutputFlags, TransferOptions),
        *(TrainOptions, PlacementOptions, SearchOptions, ServeOptions, LoadOptions, PricedStudyOptions),
        QueueOptions,
        ReplayOptions,
        ExpertShapeOptions,
    )
}


def blocks(text, language):
    return [match[2] for match in BLOCK.finditer(text) if match[1] == language]


def sections(page):
    return [
        pytest.param(text, id=text.split("\n")[0])
        for text in (ROOT / page).read_text().split("\n## ")
        if "```sh" in text
    ]


@pytest.mark.parametrize("text", [text for page in RUN_AS_WRITTEN for text in sections(page)])
@pytest.mark.slow
def test_commands_run_and_print_what_follows_them(cli, text):
    printed, ran = "", 0
    for language, body in BLOCK.findall(text):
        if language == "toml":
            Path(re.search(r"Save this as `(.+?)`", text)[1]).write_text(body)
        for line in body.splitlines() if language == "sh" else []:
            words = shlex.split(line.replace("python3 do.py", "rackfabric"), comments=True)
            if words[1] != "test":
                done = cli(*words[1:])
                assert done.status == 0, done.err
                assert all(
                    Path(words[k + 1]).exists() for k, word in enumerate(words) if word in ("--out", "--plot")
                )
                printed, ran = done.prose, ran + 1
        for line in body.splitlines() if language == "text" else []:
            assert " ".join(line.split()) in printed
    assert ran


@pytest.mark.parametrize(
    "code", blocks((ROOT / "docs/python.md").read_text(), "python"), ids=lambda _: "example"
)
def test_python_examples_hold(code):
    assert "assert " in code
    exec(code, {})


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads((ROOT / "docs/tour.ipynb").read_text())["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        *statements, last = ast.parse("".join(cell["source"])).body
        exec(ast.unparse(statements), names)
        shown = eval(ast.unparse(last), names)  # A notebook shows a cell's last line.
        assert shown._repr_png_() if hasattr(shown, "savefig") else shown._repr_html_()
    assert names["choice"].chosen["scale_out.nics_per_gpu"] == 2


def test_the_references_example_files_load(tmp_path):
    scenario, topology = (tmp_path / "scenario.toml"), (tmp_path / "topology.toml")
    for path, text in zip(
        (scenario, topology), blocks((ROOT / "docs/files.md").read_text(), "toml"), strict=True
    ):
        path.write_text(text)
    assert [job.ranks for job in rackfabric.run(scenario).jobs] == [72, 36]
    assert rackfabric.describe(rackfabric.load_cluster(topology)).scale_out_planes == 8


def public_callables():
    """Return every public function, class and method by name."""
    found = {name: getattr(rackfabric, name) for name in rackfabric.__all__}
    found |= {f"Job.{name}": method for name, method in vars(rackfabric.Job).items() if name[0] != "_"}
    found |= {"finish_times": rackfabric.solver.finish_times, "plot": Showable.plot}
    return {name: value for name, value in found.items() if callable(value) and not name.endswith("Error")}


@pytest.mark.parametrize("name", public_callables())
def test_each_public_function_lists_its_parameters_and_has_an_example_that_holds(name, tmp_path, monkeypatch):
    value = public_callables()[name]
    text = inspect.getdoc(value)
    parameters = set() if name == "Cluster" else inspect.signature(value).parameters.keys() - {"self"}
    assert {word for word in parameters if not re.search(rf"^\**{word}( :.*)?\n    \S", text, re.M)} == set()

    monkeypatch.chdir(tmp_path)
    names = vars(sys.modules[value.__module__])
    example = doctest.DocTestParser().get_doctest(text, dict(names), name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0 == failed


def test_every_public_name_is_in_the_manual():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in rackfabric.__all__ if f"`{name}" not in text] == ["__version__"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_gallery_is_that_of_the_shipped_scenarios():
    remake = runpy.run_path(str(ROOT / "plots/remake.py"))
    wanted = {file for name in shipped.names("scenarios") for file in remake["file_names"](name)}
    assert {path.name for path in (ROOT / "plots").glob("*.png")} == wanted
    assert (ROOT / "plots/README.md").read_text() == remake["index"]()


def as_flags(name, kind, option):
    """Return each way of typing an option on the command line."""
    flags = flags_of(name, option)
    if kind is bool:
        return [flags[0], f"--no-{flags[0][2:]}"] if option.default else flags
    return [f"{flag} {'|'.join(option.choices) or option.metavar}" for flag in flags]


def option_table(form, definitions):
    lines = ["| Option | Meaning | Default |", "|---|---|---|"]
    for definition in definitions:
        for name, (kind, option) in declared_in(DEFINITIONS[definition]).items():
            spellings = as_flags(name, kind, option) if form == "Flags" else [name]
            default = "off" if option.default is False else option.default_in_words
            cells = [", ".join(f"`{one}`" for one in spellings), option.help.removesuffix("."), default]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def with_current_tables(text):
    return OPTION_TABLE.sub(
        lambda old: f"{old[1]}\n{option_table(old[2], old[3].split(', '))}\n\n{old[4]}", text
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_tables_of_options_are_those_of_the_declarations(page):
    text = page.read_text(encoding="utf-8")
    assert text == with_current_tables(text), f"{page.name} is out of date. Run: python3 do.py tables"


def test_each_definition_has_one_table():
    tables = [table for page in PAGES for table in OPTION_TABLE.finditer(page.read_text(encoding="utf-8"))]
    assert sorted(name for table in tables for name in table[3].split(", ")) == sorted(DEFINITIONS)


def test_the_files_that_the_manual_names_exist():
    bases = (ROOT, ROOT / "fabric/rackfabric")
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        made_by_recipes = re.findall(r"Save it as\s+`(.+?)`", text)
        for name in re.findall(r"(?<![\w./])\.?\w[\w/]*/\w+\.py\b", text):
            assert name in made_by_recipes or any((base / name).exists() for base in bases), (page.name, name)


if __name__ == "__main__":
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if (current := with_current_tables(text)) != text:
            page.write_text(current, encoding="utf-8")
            print(f"Rewrote {page.relative_to(ROOT)}")
