"""A program that follows a release's manual keeps working.

RELEASE/manual holds the examples and the names that its manual was the first to show. They are never edited,
except to record a break that the changelog explains.
"""

import inspect
import re
import shlex
import shutil
import tomllib
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path

import pytest

import rackfabric

MANUALS = sorted(Path(__file__).parent.glob("*/manual"))
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NAMES = {manual: tomllib.loads((manual / "names.toml").read_text(encoding="utf-8")) for manual in MANUALS}


def each_example():
    cases = [
        pytest.param(manual, section, id=f"{manual.parent.name} {section.splitlines()[0]}")
        for manual in MANUALS
        for section in (manual / "examples.md").read_text(encoding="utf-8").split("\n## ")[1:]
    ]
    return pytest.mark.parametrize(("manual", "section"), cases)


def each_entry(table):
    cases = [
        pytest.param(manual, name, entry, id=f"{manual.parent.name} {name}")
        for manual, names in NAMES.items()
        for name, entry in names[table].items()
    ]
    return pytest.mark.parametrize(("manual", "name", "entry"), cases)


each_manual = pytest.mark.parametrize("manual", MANUALS, ids=lambda manual: manual.parent.name)


@pytest.fixture(autouse=True)
def in_a_copy_of_the_inputs(manual, tmp_path, monkeypatch):
    shutil.copytree(manual / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def options_of(manual, entry):
    lists = NAMES[manual]["options"]
    return [option for name in entry.get("options", "").split() for option in lists[name].split()]


def part_at(result, path):
    """Follow a dotted path of keys or attributes, taking the first item of every list."""
    for name in filter(None, path.split(".")):
        result = result[name] if isinstance(result, Mapping) else getattr(result, name)
        if isinstance(result, list | tuple):
            result = result[0]
    return result


def missing_fields(result, *tables):
    result = result[0] if isinstance(result, list) else result
    missing = []
    for path, names in (item for table in tables for item in table.items()):
        part = part_at(result, path)
        present = part if isinstance(part, Mapping) else dir(part)
        missing += [f"{path}.{name}" for name in names.split() if name not in present]
    return missing


@each_example()
def test_example_runs(manual, section, cli):
    blocks = BLOCK.findall(section)
    assert blocks
    for language, file_name, text in blocks:
        if language == "toml":
            Path(file_name).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "files":
            assert [name for name in text.split() if not Path(name).exists()] == []
        else:
            for line in text.splitlines():
                done = cli(*shlex.split(line)[1:])
                assert done.status == 0, f"{line}\n{done.err}"


@each_entry("functions")
def test_function_takes_its_arguments(manual, name, entry):
    signature = inspect.signature(attrgetter(name)(rackfabric))
    arguments = entry["arguments"].split()
    keywords = [*entry.get("keywords", "").split(), *options_of(manual, entry)]
    bound = signature.bind(*arguments, **dict.fromkeys(keywords))
    assert [bound.arguments.get(argument) for argument in arguments] == arguments
    assert [keyword for keyword in keywords if keyword not in signature.parameters] == []


@each_entry("commands")
def test_command_has_its_flags(manual, name, entry, cli):
    done = cli(*name.split(), "--help")
    assert done.status == 0
    flags = [*entry["flags"].split(), *(f"--{one.replace('_', '-')}" for one in options_of(manual, entry))]
    listed = " ".join(re.findall(r"^  (-.*?)(?:  |$)", done.out, re.MULTILINE))
    assert set(flags) - set(re.split("[ ,]+", listed)) == set()
    assert set(entry.get("values", "").split()) - set(re.findall(r"\w(?:[\w.-]*\w)?", done.out)) == set()


@each_entry("results")
def test_result_has_its_fields(manual, name, entry, cli):
    public = {name: getattr(rackfabric, name) for name in rackfabric.__all__}
    result = eval(entry["python"], public | {"cluster": rackfabric.load_cluster("small.toml", 2)})
    assert missing_fields(result, entry.get("fields", {}), entry.get("python_fields", {})) == []
    for kind in entry.get("plots", "").split():
        assert result.plot(kind).axes
    if "command" in entry:
        assert isinstance(result.rows[0], dict)
        printed = cli(*entry["command"].split(), "--format", "json").json
        assert printed.keys() >= {"schema_version", "rackfabric_version", "notes"}
        printed = part_at(printed, entry.get("json_path", ""))
        assert missing_fields(printed, entry["fields"], entry.get("json_fields", {})) == []


@each_entry("clusters")
def test_settings_and_part_names_are_known(manual, name, entry):
    assert rackfabric.load_cluster(**entry).gpus


@each_entry("choices")
def test_setting_takes_its_words(manual, name, entry):
    for word in entry.split():
        assert rackfabric.load_cluster("h100", 2, settings={name: word}).gpus == 16


@each_manual
def test_shipped_names_are_listed(manual, cli):
    assert set(NAMES[manual]["shipped"].split()) - set(re.split("[ ,]+", cli("list").prose)) == set()


@each_manual
def test_errors_have_one_base(manual):
    for name in NAMES[manual]["errors"].split():
        assert issubclass(getattr(rackfabric, name), rackfabric.RackfabricError)
