"""An option is the same as a flag, as a key of a scenario file, and as an argument in Python."""

import json
from inspect import signature
from pathlib import Path

import pytest
import tomli_w
from pytest import approx
from typer.main import get_command

import rackfabric
from rackfabric.base import options as common
from rackfabric.base.options import declared_in
from rackfabric.cli.app import app
from rackfabric.questions import run as run_module
from rackfabric.questions.scenario.tables import ClusterTable, ServeTable, TrainTable
from rackfabric.workloads.options import SearchOptions, ServeJobOptions, ServeOptions, TrainOptions

COMMANDS = get_command(app).commands
MODEL = {
    "model_type": "mixtral",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1000,
}


def defaults(*definitions):
    return {name: option.default for one in definitions for name, (_, option) in declared_in(one).items()}


@pytest.mark.parametrize(
    ("command", "definitions"),
    [
        ("bench", [common.ClusterOptions, common.BenchOptions]),
        ("run", [common.ClusterOptions, common.EngineOptions]),
        ("describe", [common.ClusterOptions, common.PriceOptions]),
        ("train", [TrainOptions, SearchOptions, common.ClusterOptions, common.BenchOptions]),
        ("serve", [ServeOptions, common.ClusterOptions, common.BenchOptions]),
        ("sweep", [common.ClusterOptions, common.EngineOptions, common.WorkerOptions, common.PriceOptions]),
        ("plan", [common.ClusterOptions, common.EngineOptions, common.WorkerOptions, common.PriceOptions]),
        ("resilience", [common.ClusterOptions, common.EngineOptions, common.WorkerOptions]),
        ("validate", [common.ClusterOptions, common.SharingOptions]),
        ("compare", [common.LogOptions, common.ClusterOptions, common.SharingOptions]),
        ("calibrate", [common.LogOptions, common.ClusterChanges, common.SharingOptions]),
    ],
)
def test_a_command_has_a_flag_with_the_declared_help_for_each_option(command, definitions):
    flags = {parameter.name: parameter for parameter in COMMANDS[command].params}
    for definition in definitions:
        for name, (_, option) in declared_in(definition).items():
            assert flags[name].opts == ["--set" if name == "settings" else "--" + name.replace("_", "-")]
            assert flags[name].help.startswith(option.help)
            assert all(choice in flags[name].metavar for choice in option.choices)


@pytest.mark.parametrize(
    ("function", "definitions"),
    [
        ("load_cluster", [common.ClusterOptions]),
        ("bench", [common.BenchOptions]),
        ("simulate", [common.EngineOptions]),
        ("train", [TrainOptions, common.BenchOptions]),
        ("search_layouts", [TrainOptions, SearchOptions, common.BenchOptions]),
        ("serve", [ServeOptions, common.BenchOptions]),
        ("Training", [TrainOptions]),
        ("Serving", [ServeJobOptions]),
        ("sweep", [common.PricedStudyOptions]),
        ("plan", [common.PricedStudyOptions]),
        ("resilience", [common.StudyOptions]),
        ("validate", [common.ClusterOptions, common.SharingOptions]),
        ("compare", [common.LogOptions, common.ClusterOptions, common.SharingOptions]),
        ("calibrate", [common.LogOptions, common.ClusterChanges, common.SharingOptions]),
    ],
)
def test_a_function_has_an_argument_with_the_declared_default_for_each_option(function, definitions):
    public, expected = getattr(rackfabric, function), defaults(*definitions)
    parameters = signature(public).parameters
    assert {name: parameters[name].default for name in expected} == expected
    assert set(parameters) <= {text.split(" : ")[0] for text in public.__doc__.splitlines()}


@pytest.mark.parametrize(("table", "definition"), [(TrainTable, TrainOptions), (ServeTable, ServeJobOptions)])
def test_a_models_table_has_exactly_the_declared_keys_and_defaults(table, definition):
    assert table(model="m").model_dump(exclude={"search"}) == {"model": "m", **defaults(definition)}


def test_the_cluster_table_has_the_declared_keys_and_defaults():
    declared = defaults(common.ClusterOptions, common.EngineOptions)
    del declared["settings"], declared["software"]  # In a file, these are settings, beside the other keys.
    assert ClusterTable().model_dump() == declared | {"topology": "helios", "fail": [], "degrade": {}}


# Each differs from its default.
TRAIN = {"tp": 2, "pp": 2, "cp": 2, "ep": 2, "seq_len": 512, "global_batch": 16, "micro_batch": 2}
TRAIN |= {"interleave": 2, "recompute": "partial", "zero": 2, "precision": "fp8"}
TRAIN |= {"sequence_parallel": False, "extrapolate": False}
TRAIN |= {"expert_tp": 1, "recompute_modules": "norms", "recompute_layers": 1, "offload_layers": 1, "fsdp": 1}
TRAIN |= {"gradient_precision": "fp32", "gather_precision": "bf16"}
TRAIN |= {"reshard": "never", "overlap_experts": True, "expert_skew": 0.5}
TRAIN |= {"framework": "maxtext", "dispatcher": "per-gpu", "domain_limit": 2}
SERVE = {"tp": 2, "ep": 2, "batch": 6, "context": 512, "precision": "fp4", "cache_precision": "fp8"}
SERVE |= {
    "prefill_racks": 0,
    "prefill_gpus": 8,
    "prefill_tp": 1,
    "prefill_ep": 1,
    "overlap": True,
    "expert_tp": 1,
}
SERVE |= {
    "pp": 2,
    "draft_tokens": 1,
    "acceptance": 0.5,
    "expert_skew": 0.2,
    "graphs": False,
    "engine": "vllm",
}
SERVE |= {"dispatcher": "per-gpu", "prefill_dispatcher": "all-to-all", "domain_limit": 2}
HARDWARE = {"racks": 2, "rack.gpus": 8, "routing.relay": "needed", "gpu.host_rate": "50GB/s"}


def as_flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        yield {"True": f"--{flag}", "False": f"--no-{flag}"}.get(str(value), f"--{flag}={value}")


@pytest.mark.parametrize(
    ("command", "definition", "options", "time"),
    [("train", TrainOptions, TRAIN, "step_time_s"), ("serve", ServeOptions, SERVE, "time_per_token_s")],
)
def test_every_option_of_a_model_reaches_the_result_in_all_three_forms(
    cli, command, definition, options, time
):
    assert options.keys() == defaults(definition).keys()
    Path("model.json").write_text(json.dumps(MODEL))
    job = {"ranks": "0-15", command: {"model": "model.json", **options}}
    Path("job.toml").write_text(tomli_w.dumps({"cluster": HARDWARE, "job": [job]}))
    settings = [f"--set={key}={value}" for key, value in HARDWARE.items()]

    by_flags = cli(command, "model.json", *as_flags(options), *settings, "--format=json").json
    by_keys = rackfabric.run("job.toml").jobs[0].figures
    by_arguments = vars(
        getattr(rackfabric, command)(rackfabric.load_cluster(settings=HARDWARE), MODEL, **options)
    )

    expected = {
        name: value for name, value in options.items() if name not in ("extrapolate", "prefill_racks")
    }
    expected |= {"prefill_gpus": 8} if command == "serve" else {"dp": 2}
    for result in (by_flags, by_keys, by_arguments):
        assert {name: result[name] for name in expected} == expected
        assert result[time] == approx(by_flags[time], rel=1e-9)


def test_sequence_parallelism_is_on_unless_it_is_turned_off_and_then_costs_memory(cli):
    Path("model.json").write_text(json.dumps(MODEL))
    absent, on, off = (
        cli("train", "model.json", "--ranks=2", "--tp=2", *flag, "--format=json").json
        for flag in ([], ["--sequence-parallel"], ["--no-sequence-parallel"])
    )
    assert [step["sequence_parallel"] for step in (absent, on, off)] == [True, True, False]
    assert off["memory_by_use_bytes"]["activations"] > on["memory_by_use_bytes"]["activations"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 4}, "zero is 4. Give a whole number from 0 to 3"),
        ({"recompute": "ful"}, "Did you mean 'full'"),
    ],
)
def test_a_bad_value_gets_the_same_message_in_all_three_forms(cli, options, message):
    refused = cli("train", "llama-3.1-70b", *as_flags(options))
    assert refused.status == 2 and message in refused.err
    with pytest.raises(rackfabric.InputError, match=rf"job\[0\].*train.*{message}"):
        rackfabric.run({"job": [{"train": {"model": "llama-3.1-70b", **options}}]})
    with pytest.raises(rackfabric.InputError, match=message):
        rackfabric.Training("llama-3.1-70b", **options)


FILE = {
    "cluster": {
        "topology": "h100",
        "racks": 2,
        "ideal": True,
        "seed": 7,
        "sharing": "paced",
        "tolerance": 0.01,
        "fail": ["rack1/gpu7"],
        "degrade": {"rack0/gpu0": 0.5},
        "scale_out.switch_ports": 32,
    },
    "job": [{"ranks": "0-1", "steps": [{"collective": "send-recv", "size": "0.9 GB"}]}],
}


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ([], {}),
        (["--seed=0"], {"seed": 0}),
        (["--sharing=auto", "--tolerance=0"], {"sharing": "auto", "tolerance": 0}),
        (["--nodes=3", "-t", "h200"], {"racks": 3, "topology": "h200"}),
        (["--set=scale_out.switch_ports=64"], {"scale_out.switch_ports": 64}),
        (["--fail=rack1/gpu6"], {"fail": ["rack1/gpu7", "rack1/gpu6"]}),
        (["--degrade=rack0/gpu2=0.25"], {"degrade": {"rack0/gpu0": 0.5, "rack0/gpu2": 0.25}}),
    ],
)
def test_a_file_keeps_each_value_for_which_no_flag_is_given(cli, monkeypatch, flags, changes):
    ran, prepare = [], run_module.prepare
    monkeypatch.setattr(
        run_module, "prepare", lambda scenario, *more: ran.append(scenario) or prepare(scenario, *more)
    )
    Path("mine.toml").write_text(tomli_w.dumps(FILE))
    [job] = cli("run", "mine.toml", *flags, "--format=json").json["jobs"]
    assert ran[0].written()["cluster"] == FILE["cluster"] | changes
    assert job["time_s"] == approx(4e-3)  # 0.9 GB at half of an ideal 450 GB/s
