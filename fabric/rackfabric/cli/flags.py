"""Turn definitions of options into a command's flags."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, get_args, is_typeddict

import typer

from rackfabric.base.errors import InputError, located
from rackfabric.base.files import shipped
from rackfabric.base.options import ClusterOptions, EngineOptions, Option, declared_in, flags_of
from rackfabric.cli.output import checked_output

if TYPE_CHECKING:
    from rackfabric.topology.cluster import Cluster


def shipped_topologies() -> list[str]:
    return shipped.names("topologies")


def shipped_scenarios() -> list[str]:
    return shipped.names("scenarios")


def topology_flag(default: str, more: str = "") -> Any:
    text = f"A preset, or a file: TOML, GraphML, ASTRA-sim, SimAI, HPCC or htsim.{more}  [default: {default}]"
    return typer.Option("-t", "--topology", metavar="NAME", help=text, autocompletion=shipped_topologies)


Topology = Annotated[str | None, topology_flag("helios")]


class Racks(TypedDict, total=False):
    racks: Annotated[
        int | None,
        Option(
            "The number of scale-up domains: racks, or servers.", left_out="1", flags=("--racks", "--nodes")
        ),
    ]


class ClusterFlags(ClusterOptions, Racks):
    """The arguments of `load_cluster`, except the topology."""


class ScenarioFlags(ClusterFlags, EngineOptions):
    """The keys of a scenario's `[cluster]`, except the topology."""


def cluster_of(topology: str | None, flags: ClusterFlags) -> "Cluster":
    from rackfabric.topology.cluster import load_cluster

    return load_cluster("helios" if topology is None else topology, **flags)


def scenario_changes(topology: str | None, flags: ScenarioFlags) -> dict[str, Any]:
    """Return the flags that were given as changes to a scenario's `[cluster]`."""
    changes = {**(flags.get("settings") or {}), **{key: v for key, v in flags.items() if key != "settings"}}
    if flags.get("fabric"):
        changes["fabric"] = str(shipped.resolve(changes["fabric"]).resolve())
    if topology is not None:
        # A path on the command line is relative to here, not to the scenario.
        path = shipped.find("topologies", topology)
        changes["topology"] = (
            path.stem if path.parent == shipped.folder("topologies") else str(path.resolve())
        )
    return changes


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each option of its parameters that are annotated with a definition.

    Such a parameter gets a dict of the options that were given. The one named `output` is checked first,
    so that a mistake in it is reported before a long run, and not after.
    """
    own = signature(command).parameters.values()
    blocks = {p.name: declared_in(p.annotation) for p in own if is_typeddict(p.annotation)}
    parameters = []
    for parameter in own:
        if parameter.name in blocks:
            parameters += [_flag(name, *declared) for name, declared in blocks[parameter.name].items()]
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(command)
    def run(**typed: Any) -> None:
        given = {block: _given(options, typed) for block, options in blocks.items()}
        if "output" in given:
            output = checked_output(given["output"])
            given["output"] = {name: value for name, value in output.items() if name in blocks["output"]}
        command(**typed, **given)

    run.__dict__["__signature__"] = signature(command).replace(parameters=parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(name: str, kind: Any, option: Option) -> Parameter:
    flags, text = flags_of(name, option), option.help_with_default
    # Text comes before numbers, since an option that takes both, such as a load of 90%, reads its own text.
    typed: Any = next((one for one in (bool, Path, str, int, float) if one in (kind, *get_args(kind))), None)
    if name in ("settings", "fail", "degrade"):
        typed, text = list[str], f"{text} Repeatable."
    if typed is bool:
        flag = typer.Option(f"{flags[0]}/--no-{flags[0][2:]}" if option.default else flags[0], help=text)
    elif option.choices:
        choices = list(option.choices)
        flag = typer.Option(*flags, metavar="|".join(choices), help=text, autocompletion=lambda: choices)
    else:
        flag = typer.Option(*flags, metavar=option.metavar, help=text)
    flag.show_default = False
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[typed | None, flag])


def _given(options: Mapping[str, object], typed: dict[str, Any]) -> dict[str, Any]:
    """Take some options out of all that were `typed`, and return those given, as Python would give them."""
    given = {name: value for name in options if (value := typed.pop(name)) is not None}
    if "settings" in given:
        given["settings"] = read_settings(given["settings"])
    if "degrade" in given:
        from rackfabric.topology.cluster import shares_by_name

        with located("--degrade"):
            given["degrade"] = shares_by_name(given["degrade"])
    return given


def read_settings(texts: list[str]) -> dict[str, Any]:
    from rackfabric.base.files.toml import parse_value

    settings = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (equals and key.strip() and value.strip()):
            raise InputError(
                f"--set {text[:80]!r} needs a key, = and a value, as in scale_out.nics_per_gpu=2."
            )
        settings[key.strip()] = parse_value(value)
    return settings
