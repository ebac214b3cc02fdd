"""A program written against a release keeps working: today's interface holds all of each release's.

An interface is a table of plain facts by subject, such as "--fail repeats" of "rackfabric bench". It is
found only as a user would find it, by calling functions and running commands, so submodules are free to
move. Of a function, "racks at 1" is an argument's position and "racks=" its keyword; of a result, ".gpus"
is any attribute and "field gpus" a dataclass field. A subject leads into a result with "[]" for the items
of a list and "/" before a key.

At each release, record it in a new folder, and never edit it:

    python tests/stored/test_interface.py > tests/stored/v2/interface.json
"""

import csv
import dataclasses
import inspect
import io
import json
import os
import pickle
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import chdir, redirect_stderr, redirect_stdout
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import pytest
import typer.main
from matplotlib.figure import Figure

import rackfabric
from rackfabric.cli import main
from rackfabric.cli.app import app

STORED = Path(__file__).resolve().parent
RELEASES = sorted(STORED.glob("v*/interface.json"))

# Small inputs, beside those of v1/. The facts of a release are about these, so add cases and change none.
MODEL = "config.json"
INPUTS = {
    MODEL: """{
        "model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4,
        "num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 32000
    }""",
    "models.toml": f"""
        cluster = {{ topology = "topology.toml", racks = 2 }}
        job = [
          {{ name = "learn", ranks = "0-3", train = {{ model = "{MODEL}" }} }},
          {{ name = "answer", ranks = "4-7", serve = {{ model = "{MODEL}" }} }},
        ]
    """,
    "benches.toml": """
        cluster = { topology = "topology.toml" }
        bench = [{ label = "line", collective = "all-reduce", size = "1 GB" }]
    """,
    "failures.toml": """
        cluster = { topology = "topology.toml", racks = 2 }
        job = [{ name = "sum", steps = [{ collective = "all-reduce", size = "1 GB" }] }]
        resilience = { trials = 4, part = [{ name = "rack*/switch0", down = "30%" }] }
    """,
    "times.csv": """\
sweep_id,system,domains,ranks,scale_out_gbps_per_gpu,collective,bytes,time_us
one,h100,1,2,,send-recv,1024,30
one,h100,1,2,,send-recv,1073741824,9000
""",
    "slow.log": """\
# Collective test starting: sendrecv_perf
# Using devices
#  Rank 0 Group 0 Pid 7 on host0 device 0 [0x10] NVIDIA H100 80GB HBM3
#  Rank 1 Group 0 Pid 8 on host0 device 1 [0x11] NVIDIA H100 80GB HBM3
# size count type redop root time algbw busbw #wrong time algbw busbw #wrong
# (B) (elements) (us) (GB/s) (GB/s) (us) (GB/s) (GB/s)
1024 256 float none -1 30.0 0.03 0.03 0 30.0 0.03 0.03 0
1048576 262144 float none -1 40.0 26.21 26.21 0 40.0 26.21 26.21 0
67108864 16777216 float none -1 600.0 111.85 111.85 0 600.0 111.85 111.85 0
268435456 67108864 float none -1 2300.0 116.71 116.71 0 2300.0 116.71 116.71 0
1073741824 268435456 float none -1 9000.0 119.30 119.30 0 9000.0 119.30 119.30 0
""",
}
COMMANDS = {
    "bench": "bench all-reduce --size 1GB -t topology.toml --racks 2 --fail rack0/switch0",
    "run steps": "run scenario.toml",
    "run models": "run models.toml",
    "run benches": "run benches.toml",
    "describe": "describe -t topology.toml --racks 2",
    "train": f"train {MODEL} -t topology.toml",
    "train --search": f"train {MODEL} -t topology.toml --search --tp 2 --pp 1 --cp 1 --top 2",
    "serve": f"serve {MODEL} -t topology.toml",
    "sweep": "sweep study.toml --workers 1",
    "plan": "plan study.toml --workers 1",
    "resilience": "resilience failures.toml --workers 1",
    "validate": "validate times.csv",
    "compare": "compare slow.log",
    "calibrate": "calibrate slow.log",
}
# The keys of these are data, such as the labels of citations, and are no part of the interface.
DATA = ("/sources", "inputs.json/scenario", "calibrate().settings")


class Interface:
    """What a program may count on, which may only grow, and what it must supply, which may only shrink."""

    def __init__(self):
        self.offers = defaultdict(set)
        self.requires = defaultdict(set)

    def breaches(self, release):
        """Return a line for each way in which a program written against `release` could fail."""
        lost = [
            f"{subject}: lost {fact}"
            for subject, facts in release["offers"].items()
            for fact in facts
            if fact not in self.offers.get(subject, ())
        ]
        demanded = [
            f"{subject}: now requires {name}"
            for subject, names in release["requires"].items()
            for name in sorted(self.requires.get(subject, ()))
            if name not in names
        ]
        return lost + demanded

    def json_text(self):
        """Return JSON with one line for each subject."""

        def lines(table):
            return ",\n".join(f"{json.dumps(key)}: {json.dumps(sorted(table[key]))}" for key in sorted(table))

        return f'{{"offers": {{\n{lines(self.offers)}\n}},\n"requires": {{\n{lines(self.requires)}\n}}}}'


def record():
    """Return the interface of the rackfabric that is imported."""
    interface = Interface()
    record_names(interface)
    record_commands(interface)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), blank_pictures():
        shutil.copytree(STORED / "v1", folder, dirs_exist_ok=True)
        Path("cases.jsonl").unlink()
        for name, text in INPUTS.items():
            Path(name).write_text(text)
        with patch.dict(os.environ, XDG_CACHE_HOME=folder):
            record_results(interface)
            record_outputs(interface)
    return interface


def blank_pictures():
    """Save a tiny blank in place of each plot: only its name matters here, and drawing is slow."""
    save = Figure.savefig
    return patch.object(Figure, "savefig", lambda _, *args, **kw: save(Figure((0.1, 0.1)), *args, **kw))


# Python


def record_names(interface):
    record_signature(interface, "solver.finish_times", rackfabric.solver.finish_times)
    for name in rackfabric.__all__:
        interface.offers["rackfabric"].add(name)
        value = getattr(rackfabric, name)
        if inspect.isclass(value):
            if issubclass(value, Exception):
                interface.offers[name] |= {f"caught as {base.__name__}" for base in value.__mro__[:-1]}
        elif callable(value):
            record_signature(interface, name, value)


def record_signature(interface, name, function):
    offers, requires = interface.offers[name], interface.requires[name]
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            offers.add(f"{parameter.name} at {position}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            offers.add(f"{parameter.name}=")
        if parameter.default is parameter.empty:
            requires.add(parameter.name)
        else:
            offers.add(f"{parameter.name} defaults to {parameter.default!r}")


def call(function, *args, **keywords):
    """Call with every default spelled out, so that a signature cannot show what the function refuses."""
    arguments = inspect.signature(function).bind(*args, **keywords)
    arguments.apply_defaults()
    return function(*arguments.args, **arguments.kwargs)


def record_results(interface):
    cluster = call(rackfabric.load_cluster, "topology.toml", 2)
    interface.offers["Cluster"] |= public_names(cluster) & {"name", "gpus", "racks", "graph"}  # as documented
    record_value(interface, "Cluster.graph.nodes", [data for _, data in cluster.graph.nodes(data=True)])
    record_value(interface, "Cluster.graph.edges", [data for *_, data in cluster.graph.edges(data=True)])
    results = {
        "bench()": call(rackfabric.bench, cluster, "all-reduce"),
        "run(steps)": call(rackfabric.run, "scenario.toml"),
        "run(models)": call(rackfabric.run, "models.toml"),
        "describe()": call(rackfabric.describe, cluster),
        "train()": call(rackfabric.train, cluster, MODEL),
        "search_layouts()": call(rackfabric.search_layouts, cluster, MODEL, tp=4, pp=1, cp=1, top=2),
        "serve()": call(rackfabric.serve, cluster, MODEL),
        "sweep()": call(rackfabric.sweep, "study.toml", workers=1),
        "plan()": call(rackfabric.plan, "study.toml", workers=1),
        "resilience()": call(rackfabric.resilience, "failures.toml", workers=1),
        "validate()": call(rackfabric.validate, "times.csv"),
        "compare()": call(rackfabric.compare, "slow.log"),
        "calibrate()": call(rackfabric.calibrate, "slow.log"),
        "list_shipped()": call(rackfabric.list_shipped),
        "init()": call(rackfabric.init),
        "write_report()": call(rackfabric.write_report, "benches.toml", "report"),
    }
    for subject, result in results.items():
        record_value(interface, subject, result)
        for kind in (list, dict, Path):
            if isinstance(result, kind):
                interface.offers[subject].add(f"is a {kind.__name__}")
        if works(lambda value: pickle.loads(pickle.dumps(value)), result):
            interface.offers[subject].add("works with pickle")


def record_value(interface, subject, value):
    """Record the attributes of a result or the keys of a table, and those of everything in it."""
    if subject.endswith(DATA):
        return
    if isinstance(value, list | tuple):
        for item in value:
            record_value(interface, f"{subject}[]", item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            interface.offers[subject].add(str(key))
            record_value(interface, f"{subject}/{key}", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, rackfabric.Cluster):
        facts = interface.offers[subject]
        fields = {field.name for field in dataclasses.fields(value)}
        for name in public_names(value):
            facts.add(f".{name}")
            if name in fields:
                facts.add(f"field {name}")
            record_value(interface, f"{subject}.{name}", getattr(value, name))
        if value.__dataclass_params__.frozen:
            facts.add("is frozen")
        if works(dataclasses.asdict, value):
            facts.add("works with asdict")


def public_names(value):
    return {name for name in dir(value) if not name.startswith("_")}


def works(function, value):
    try:
        function(value)
    except (TypeError, AttributeError, pickle.PickleError):
        return False
    return True


# The command line


def record_commands(interface):
    program = typer.main.get_command(app)
    context = program.context_class(program, **program.context_settings)
    record_parameters(interface, "rackfabric COMMAND", program.get_params(context))
    for name in program.list_commands(context):
        interface.offers["rackfabric COMMAND"].add(name)
        command = program.get_command(context, name)
        parameters = command.get_params(command.context_class(command, parent=context))
        record_parameters(interface, f"rackfabric {name}", parameters)


def record_parameters(interface, subject, parameters):
    offers, requires = interface.offers[subject], interface.requires[subject]
    arguments = [parameter for parameter in parameters if parameter.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        offers.add(f"argument {position}")
        if argument.nargs == -1:
            offers.add(f"argument {position} repeats")
        if argument.required:
            requires.add(f"argument {position}")
    for option in (parameter for parameter in parameters if parameter.param_type_name == "option"):
        for flag in option.opts + option.secondary_opts:
            offers.add(flag if option.is_flag else f"{flag} VALUE")
            if option.multiple:
                offers.add(f"{flag} repeats")
        offers |= {f"{alias} is {flag}" for flag, alias in combinations(sorted(option.opts), 2)}
        if option.required:
            requires.add(option.opts[0])


def printed(command):
    """Run a command in this process and return its standard output."""
    with (
        patch.object(sys, "argv", ["rackfabric", *command.split()]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stop,
    ):
        main()
    assert stop.value.code == 0, f"`rackfabric {command}` failed: {err.getvalue()}"
    return out.getvalue()


def columns(text):
    return set(next(csv.reader(io.StringIO(text))))


def record_outputs(interface):
    record_value(interface, "list: json", json.loads(printed("list --format json")))
    interface.offers["list: csv"] |= columns(printed("list --format csv"))
    for case, command in COMMANDS.items():
        out = Path("out", case.replace(" ", "_"))
        as_json = printed(f"{command} --format json --out {out}")
        as_csv = printed(f"{command} --format csv")
        record_value(interface, f"{case}: json", json.loads(as_json))
        interface.offers[f"{case}: csv"] |= columns(as_csv)
        record_folder(interface, case, out)
        assert json.loads((out / "results.json").read_text()) == json.loads(as_json), case
        assert columns((out / "results.csv").read_text()) == columns(as_csv), case


def record_folder(interface, case, folder):
    interface.offers[f"{case}: files"] |= {path.name for path in folder.iterdir()}
    for path in folder.glob("*.csv"):
        if path.name != "results.csv":
            interface.offers[f"{case}: {path.name}"] |= columns(path.read_text())
    inputs = json.loads((folder / "inputs.json").read_text())
    # Every command writes its clusters alike, so their many keys are kept once.
    record_value(interface, "inputs.json/clusters", inputs["clusters"])
    record_value(interface, f"{case}: inputs.json", inputs | {"clusters": []})


# The tests


@pytest.fixture(scope="module")
def today():
    return record()


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.parent.name)
def test_a_program_written_against_a_release_keeps_working(today, path):
    breaches = today.breaches(json.loads(path.read_text()))
    assert not breaches, "\n".join(breaches)


def test_the_first_release_is_on_record():
    assert STORED / "v1" / "interface.json" in RELEASES


@pytest.mark.parametrize(
    ("later", "breach"),
    [
        (lambda a, b=1, *, c=2, d=3: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, b=1: None, "f: lost c="),
        (lambda a, c=2, b=1: None, "f: lost b at 1"),
        (lambda a, *, b=1, c=2: None, "f: lost b at 1"),
        (lambda a, /, b=1, *, c=2: None, "f: lost a="),
        (lambda a, b=5, *, c=2: None, "f: lost b defaults to 1"),
        (lambda a, b=1, *, c=2, d: None, "f: now requires d"),
    ],
)
def test_only_changes_that_break_a_caller_are_breaches(later, breach):
    release, changed = Interface(), Interface()
    record_signature(release, "f", lambda a, b=1, *, c=2: None)
    record_signature(changed, "f", later)
    breaches = changed.breaches(json.loads(release.json_text()))
    assert breach in breaches if breach else not breaches


if __name__ == "__main__":
    print(record().json_text())
