"""What every result can do besides hold its numbers: plot itself, and show itself in a notebook."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from matplotlib.figure import Figure

Row = dict[str, Any]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result", bound="Showable")


class Showable:
    """Hands itself to `present`, which is imported only then. This is the one import that points up."""

    __slots__ = ()

    def plot(self, kind: str | None = None) -> "Figure":
        """Return the main plot as a matplotlib figure.

        Parameters
        ----------
        kind
            The name of another plot: any that the command's `--out` writes, such as "links".

        Examples
        --------
        >>> from rackfabric import bench, load_cluster
        >>> figure = bench(load_cluster(), "all-reduce", "1MiB:1GiB").plot("latency")
        >>> figure.axes[0].get_ylabel()
        'time to complete'
        """
        from rackfabric.present.results import figure_of

        return figure_of(self, kind)

    def _repr_html_(self) -> str | None:
        from rackfabric.present.results import html_of

        return html_of(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the numbers, and not the source, which may hold a whole simulation."""
        return {key: value for key, value in vars(self).items() if key != "_source"}


class Result(Showable):
    """The base of result dataclasses. The source is in a slot, so that `vars` and `asdict` do not see it."""

    __slots__ = ("_source",)


class ResultList(list[_Item], Showable):
    """The base of results that are lists."""


def with_source(result: _Result, source: object) -> _Result:
    """Attach what `present` needs besides the numbers, such as the cluster that they are about."""
    object.__setattr__(result, "_source", source)
    return result


def source_of(result: Showable) -> Any:
    return getattr(result, "_source", None)


def flat_row(result: "DataclassInstance") -> Row:
    """Return a model's result as one row: `exposed_by_parallelism_s["data"]` becomes `exposed_data_s`."""
    row: Row = {}
    for key, value in ((own.name, getattr(result, own.name)) for own in fields(result)):
        if isinstance(value, dict):
            words = key.split("_")
            row |= {f"{words[0]}_{part}_{words[-1]}": amount for part, amount in value.items()}
        elif not isinstance(value, tuple) and key != "topology":
            row[key] = value
    return row
