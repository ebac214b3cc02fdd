"""How options are declared and checked, and the options that several commands share.

Each option is declared once. Flags, TOML keys, Python arguments and the manual's tables derive from that.
A definition is a TypedDict whose fields are `Annotated[type, Option(...)]`. Editors complete its keys
wherever a function takes `**options: Unpack[Definition]`.

Nothing here may import NumPy or pydantic, because `rackfabric --help` imports this module.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, wraps
from inspect import Parameter, cleandoc, signature
from numbers import Integral, Real
from pathlib import Path
from textwrap import fill, indent
from typing import Annotated, Any, TypedDict, TypeVar, cast, get_args, get_type_hints

from rackfabric.base.errors import InputError, choose

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Definition = TypeVar("_Definition")


@dataclass(frozen=True)
class Option:
    """What an option means and what it may be."""

    help: str
    default: Any = None
    left_out: str = ""  # The default in words, where `default` itself does not say what happens.
    choices: tuple[str, ...] = ()
    between: tuple[int, int] | None = None  # A number's minimum and maximum.
    flags: tuple[str, ...] = ()  # The command line's flags, if they are not just --NAME.
    metavar: str = "N"

    @property
    def default_in_words(self) -> str:
        """The default as help shows it. It is empty for an option that is simply off or absent."""
        if self.left_out or self.default is None or self.default is False or self.default == ():
            return self.left_out
        return "on" if self.default is True else str(self.default)

    @property
    def help_with_default(self) -> str:
        return f"{self.help}  [default: {self.default_in_words}]" if self.default_in_words else self.help


@cache
def declared_in(definition: type) -> dict[str, tuple[Any, Option]]:
    """Return the type and the declaration of each option of a definition, by name."""
    hints = get_type_hints(definition, include_extras=True)
    return {name: (get_args(hint)[0], get_args(hint)[1]) for name, hint in hints.items()}


def flags_of(name: str, option: Option) -> tuple[str, ...]:
    return option.flags or (f"--{name.replace('_', '-')}",)


def pick(definition: type[_Definition], given: Mapping[str, Any]) -> _Definition:
    """Return the options of one definition out of `given`, with the default for any that is missing."""
    declared = declared_in(cast(type, definition))
    return cast(
        _Definition, {name: given.get(name, option.default) for name, (_, option) in declared.items()}
    )


def checked(definition: type[_Definition], given: Mapping[str, Any]) -> _Definition:
    """Like `pick`, but put each choice in its standard spelling, and raise InputError for a bad value."""
    options = cast(dict[str, Any], pick(definition, given))
    for name, (kind, option) in declared_in(cast(type, definition)).items():
        value = options[name]
        if kind is bool and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false.")
        if value is None:
            options[name] = option.default
        elif option.choices:
            options[name] = choose(name.replace("_", " "), str(value), option.choices)
        elif option.between and float in (kind, *get_args(kind)):
            least, most = option.between
            if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
                raise InputError(f"{name} is {str(value)[:40]}. Give a number from {least} to {most:,}.")
            options[name] = float(value)
        elif option.between:
            options[name] = whole_number(name, value, *option.between)
    return cast(_Definition, options)


def whole_number(name: str, value: object, least: int, most: int) -> int:
    """Return `value` as an int, or raise InputError unless it is a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {str(value)[:40]}. Give a whole number from {least} to {most:,}.")
    return int(value)


def takes_options(function: _Function) -> _Function:
    """Make `**options: Unpack[Definition]` behave, and read in `help()`, as named keyword arguments.

    The function gets every option, defaults filled in. In its docstring, the entry for `**options` is
    replaced by an entry for each of them. On a class, this applies to the constructor.
    """
    if isinstance(function, type):
        constructor = vars(function)["__init__"]
        constructor.__doc__ = function.__doc__
        setattr(function, "__init__", takes_options(constructor))  # noqa: B010 - mypy forbids assigning it
        function.__doc__ = vars(function)["__init__"].__doc__
        return function
    original = signature(function)
    *named, rest = original.parameters.values()
    [definition] = get_args(rest.annotation)
    declared = declared_in(definition)
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=kind)
        for name, (kind, option) in declared.items()
    ]
    expanded = original.replace(parameters=[*named, *keywords])

    @wraps(function)
    def with_defaults(*arguments: Any, **given: Any) -> Any:
        if unknown := given.keys() - expanded.parameters.keys():
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {min(unknown)!r}")
        return function(*arguments, **(pick(definition, given) | given))

    entries = "".join(_docstring_entry(name, option) for name, (_, option) in declared.items())
    docstring = re.sub(r"\*\*options\n(    .*\n)+", lambda _: entries, cleandoc(function.__doc__ or ""))
    with_defaults.__dict__["__signature__"], with_defaults.__doc__ = expanded, docstring
    return cast(_Function, with_defaults)


def _docstring_entry(name: str, option: Option) -> str:
    choices = f" : {{{', '.join(map(repr, option.choices))}}}" if option.choices else ""
    return f"{name}{choices}\n{indent(fill(option.help_with_default, 96), '    ')}\n"


SHARINGS = ("auto", "fair", "paced")
DATE_ORDERS = ("day-first", "month-first")
TIME_FORMATS = ("s", "ms", "us", "ns", "ps", "min", "h", "d", *DATE_ORDERS)
SOFTWARES = ("today", "tuned")
SOFTWARE_NAMES = {"today": "today's software", "tuned": "tuned software"}
PLACEMENTS = ("aligned", "packed", "scattered", "random")


class ClusterChanges(TypedDict, total=False):
    """How a cluster differs from its topology."""

    fabric: Annotated[
        str | Path | None,
        Option(
            "A real scale-out network: ibnetdiscover's output, Slurm's topology or a CSV of cables.",
            metavar="FILE",
        ),
    ]
    settings: Annotated[
        Mapping[str, Any] | None,
        Option(
            "Changes to any setting, such as scale_out.nics_per_gpu=2.", flags=("--set",), metavar="KEY=VALUE"
        ),
    ]
    software: Annotated[
        str | None,
        Option(
            "today is what NCCL or RCCL does now; tuned is a library written for the hardware.",
            left_out="today, or a topology file's own",
            choices=SOFTWARES,
        ),
    ]
    fail: Annotated[
        Iterable[str],
        Option(
            "Dead parts: rack0/gpu5/link7, 'rack*/switch3', or at random scale-out-links@0.5%.",
            default=(),
            metavar="NAME",
        ),
    ]
    degrade: Annotated[
        Mapping[str, float | str] | None,
        Option(
            "Slow parts, each with the share of its rate left: rack0/gpu5/nic1=0.5.", metavar="NAME=SHARE"
        ),
    ]
    seed: Annotated[int, Option("The seed of hashing and random choices.", default=0)]


class ClusterOptions(ClusterChanges, total=False):
    ideal: Annotated[
        bool, Option("No latency or launch cost, and every efficiency 1: checkable by hand.", default=False)
    ]


class RankOptions(TypedDict, total=False):
    ranks: Annotated[
        int | None,
        Option(
            "The number of ranks. `train` places them; otherwise they are spread evenly over the racks.",
            left_out="all",
        ),
    ]


class SharingOptions(TypedDict, total=False):
    sharing: Annotated[
        str,
        Option(
            "fair gives each pair its own max-min flow; paced moves all pairs in step; auto is fair when "
            "there are few pairs.",
            default="auto",
            choices=SHARINGS,
        ),
    ]


class EngineOptions(SharingOptions, total=False):
    tolerance: Annotated[
        float,
        Option("Trade exactness for speed in fair sharing, such as 0.01.", 0.0, "0, exact", metavar="X"),
    ]


class BenchOptions(RankOptions, EngineOptions):
    """The options of a job that runs alone on the cluster."""


class PlotOptions(TypedDict, total=False):
    """For Python only: a command works out the plots that `--plot` and `--out` ask for."""

    all_plots: Annotated[
        bool | None,
        Option(
            "Work out every plot, even those that need more simulation. False is quicker.",
            left_out="on, up to 10,000 GPUs",
        ),
    ]


class LogOptions(TypedDict, total=False):
    """Facts that a benchmark log may not state."""

    collective: Annotated[str | None, Option("The collective, if a log does not tell.", metavar="NAME")]
    ranks: Annotated[int | None, Option("The number of ranks, if a log does not tell.")]
    nodes: Annotated[int | None, Option("The number of hosts, if a log does not tell.")]
    racks: Annotated[
        int | None, Option("The number of scale-up domains.", left_out="one a server; trays fill racks")
    ]


class WorkerOptions(TypedDict, total=False):
    workers: Annotated[int | None, Option("The number of processes on this machine.", left_out="all cores")]
    scheduler: Annotated[
        str | None, Option("Run on a Dask cluster, such as tcp://127.0.0.1:8786.", metavar="ADDRESS")
    ]


class StudyOptions(WorkerOptions, total=False):
    cluster: Annotated[
        Any, Option('A `Cluster` to start from, or changes to keys of `[cluster]`, such as {"racks": 4}.')
    ]
    checkpoint: Annotated[
        str | Path | None, Option("A file in which each finished case is saved, so that it is not run again.")
    ]


class PriceOptions(TypedDict, total=False):
    prices: Annotated[
        str | Path | Mapping[str, Any] | None,
        Option("A file of your prices and watts; `rackfabric init prices` writes one.", metavar="FILE"),
    ]


class PricedStudyOptions(StudyOptions, PriceOptions):
    """The options of a study that reports cost."""
