"""The manual's commands and examples run, and give what it says.

Run as a script, which `python3 do.py tables` does, this file rewrites the manual's generated tables.
"""

import ast
import doctest
import inspect
import json
import re
import runpy
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path
from typing import get_args

import pytest
import typer

import rackfabric
from rackfabric.base.files import shipped
from rackfabric.base.files.schema import Model
from rackfabric.base.options import BenchOptions, PricedStudyOptions, declared_in, flags_of
from rackfabric.calibration import held_out, refit
from rackfabric.cli.app import app
from rackfabric.cli.flags import ClusterFlags
from rackfabric.cli.output import OutputFlags
from rackfabric.jobs.job import TransferOptions
from rackfabric.topology import settings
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
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [
    *MANUAL,
    ROOT / "CHANGELOG.md",
    ROOT / "plots/README.md",
    *sorted(ROOT.glob("benchmarks/**/README.md")),
]
RECIPES = ROOT / "docs" / "extend.md"  # They change the package, so test_recipes.py runs them on a copy.
RUNS_THE_TESTS = re.compile(r"python3 do.py (test|check|tables|gallery)\b|bash .ci/run")
BLOCK = re.compile(r"^ *```(\w*) ?(\S*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
OPTION_TABLE = re.compile(
    r"^(<!-- (Flags|Keywords|Settings) of ([\w, ]+) -->\n).*?^(<!-- End -->)", re.MULTILINE | re.DOTALL
)
PROGRESS = re.compile(r"\[\d")  # What a slow machine logs when standard error is not a terminal.
SCREEN_LINES = 36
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


def read(page):
    return page.read_text(encoding="utf-8")


def write_the_readers_own_files():
    """Write the logs, trace and fabric that the manual expects its reader to have."""
    from calibration.made_logs import simulated_s, write_log

    inputs = ROOT / "tests/stored/1.1/manual/inputs"
    shutil.copytree(inputs / "traces", "traces")
    shutil.copy(inputs / "topology.conf", ".")
    Path("logs").mkdir()
    write_log(Path("logs/all_reduce.log"), "all-reduce", 16, 2, simulated_s("h100", "all-reduce", 2, 16))


def run_command(cli, line):
    """Run a line of the manual, hold its output to the rules of the terminal, and return that output."""
    program, *typed = shlex.split(line.replace("python3 do.py", "rackfabric"), comments=True)
    assert program == "rackfabric", f"Nothing runs: {line}"
    words = [name for word in typed for name in (Path().glob(word) if "*." in word else [word])]
    done = cli(*words)
    assert done.status == 0, f"{line}\n{done.prose}"
    for flag, path in pairwise(words):
        assert flag not in ("--out", "--plot") or Path(path).exists(), line
    shown = [text for text in f"{done.out}{done.err}".splitlines() if not PROGRESS.match(text)]
    assert len(shown) <= SCREEN_LINES, line
    assert set(words) & set(re.findall(r"--[\w-]+", done.prose)) == set(), "A hint names a given option."
    caveats = [text for text in shown if text.startswith(("Note", "Warning"))]
    assert [text for text in caveats if done.prose.count(" ".join(text.split()[1:])) > 1] == [], line
    return done.prose


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if "```" in read(page) and page != RECIPES], ids=lambda page: page.name
)
@pytest.mark.slow
def test_every_block_runs(cli, page):
    """A block with a file's name is saved for a later one, other TOML is a scenario, and text is output."""
    write_the_readers_own_files()
    printed, found = "", BLOCK.findall(read(page))
    for number, (language, name, body) in enumerate(found):
        if name:
            Path(name).write_text(body)
            assert any(name in later for _, _, later in found[number + 1 :]), f"Nothing uses {name}."
        elif language == "toml":
            Path("scenario.toml").write_text(body)
            printed = run_command(cli, "rackfabric run scenario.toml")
        elif language == "python":
            exec(body, {})
        elif language == "sh":
            lines = [line for line in body.splitlines() if not RUNS_THE_TESTS.match(line)]
            printed = " ".join(run_command(cli, line) for line in lines)
        else:
            assert language == "text", f"Nothing runs this block:\n{body}"
            for line in body.splitlines():
                assert " ".join(line.split()) in printed


def test_a_long_sweep_shows_every_second_size_unless_details_are_asked_for(cli):
    def sizes(*flags):
        out = cli("bench", "send-recv", "--ranks", 2, "--sizes", "1KiB:16MiB", "--ideal", *flags).out
        return re.findall(r"^ *(\d+ [KM])iB  ", out, re.MULTILINE)

    assert sizes() == ["1 K", "4 K", "16 K", "64 K", "256 K", "1 M", "4 M", "16 M"]
    assert len(sizes("--details")) == 15


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_commands_in_the_prose_have_the_flags_that_they_show(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"`rackfabric ([a-z]+)([^`]*)`", read(page)):
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"(?<=\s)--?[a-z][\w-]*", rest)) <= flags | {"--help"}, name


def in_the_prose(pattern):
    """Return each different span of code, outside the manual's blocks, that starts with `pattern`."""
    spans = {span for page in MANUAL for span in re.findall(r"`([^`]+)`", BLOCK.sub("", read(page)))}
    return sorted(span for span in spans if re.match(pattern, span))


# --install-completion would edit the user's shell.
@pytest.mark.parametrize("line", in_the_prose(r"rackfabric (?!--install-completion)"))
@pytest.mark.slow
def test_commands_in_the_prose_run(cli, line, monkeypatch):
    if line.startswith("rackfabric fit"):  # On all the sweeps it takes minutes.
        few = [sweep for sweep in refit.healthy_sweeps() if sweep.setup.system == "mi300x"]
        for module in (refit, held_out):
            monkeypatch.setattr(module, "healthy_sweeps", lambda: few)
    shutil.copy(ROOT / "tests/stored/1.1/manual/inputs/table.csv", ".")
    done = cli(*line.replace("NAME", "starter").replace("COMMAND", "train").split()[1:])
    assert done.status == 0, done.prose


def test_flags_settings_and_jobs_in_the_prose_exist():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for one in commands for given in one.params for flag in given.opts + given.secondary_opts}
    others = {"--help", "--nthreads"}  # The second is Dask's.
    assert {span.split()[0] for span in in_the_prose("--[a-z]")} - flags - others == set()

    tables = "|".join(name for name in settings.Settings.model_fields if name != "vpods")
    for span in in_the_prose(rf"(--set )?({tables})\.\w"):
        table, key = re.search(r"(\w+)\.(\w+)", span).groups()
        assert key in model_of(table).model_fields, span

    [job] = in_the_prose(r"Job\(")
    assert eval(job, {"Job": rackfabric.Job, "Training": rackfabric.Training}).workload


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
    value = "|".join(option.choices) or option.metavar
    return [f"{flag} {value}" for flag in flags]


def in_words(words, conjunction):
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def in_backticks(names):
    return ", ".join(f"`{name}`" for name in names)


def option_table(form, definitions):
    rows = ["| Option | Meaning | Default |", "|---|---|---|"]
    for definition in definitions:
        for name, (kind, option) in declared_in(DEFINITIONS[definition]).items():
            spellings = as_flags(name, kind, option) if form == "Flags" else [name]
            default = "off" if option.default is False else option.default_in_words
            cells = [in_backticks(spellings), option.help.removesuffix("."), default]
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def model_of(table):
    hint = settings.Settings.model_fields[table].annotation
    return (*get_args(hint), hint)[0]  # A table may be optional.


def settings_table(tables):
    """Write a row for each docstring, with the fields since the one before. Python drops such docstrings."""
    lines = ["| Setting | Meaning |", "|---|---|"]
    for table in tables:
        model = model_of(table)
        [source] = ast.parse(inspect.getsource(model)).body
        keys = []
        for field, docstring in pairwise([*source.body, None]):
            if isinstance(field, ast.AnnAssign):
                keys.append(f"{table}.{field.target.id}" if len(tables) > 1 else field.target.id)
                if isinstance(docstring, ast.Expr):
                    meaning = " ".join(docstring.value.value.split()).removesuffix(".")
                    lines.append(f"| {in_backticks(keys)} | {choices_of(field, model)}{meaning} |")
                    keys = []
        assert not keys, f"{keys} need a docstring."
    return "\n".join(lines)


def choices_of(field, model):
    names = vars(inspect.getmodule(model)) | {"one_of": lambda _, *words: words}
    for node in ast.walk(field.annotation):
        if isinstance(node, ast.Call) and node.func.id == "one_of":
            return in_words([f"`{word}`" for word in eval(ast.unparse(node), names)], "or") + ". "
    return ""


def with_current_tables(text):
    def current(old):
        names = old[3].split(", ")
        table = settings_table(names) if old[2] == "Settings" else option_table(old[2], names)
        return f"{old[1]}\n{table}\n\n{old[4]}"

    return OPTION_TABLE.sub(current, text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_tables_of_options_are_those_of_the_declarations(page):
    text = page.read_text(encoding="utf-8")
    assert text == with_current_tables(text), f"{page.name} is out of date. Run: python3 do.py tables"


def test_each_definition_has_one_table():
    tables = [
        table for page in PAGES for table in OPTION_TABLE.finditer(read(page)) if table[2] != "Settings"
    ]
    assert sorted(name for table in tables for name in table[3].split(", ")) == sorted(DEFINITIONS)


def test_every_setting_is_in_the_manual():
    reference = " ".join(read(ROOT / "docs" / name) for name in ("settings.md", "files.md"))
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", reference))))
    tables = [one for one in vars(settings).values() if isinstance(one, type) and issubclass(one, Model)]
    assert {key for table in tables for key in table.model_fields} - shown == set()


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
