"""The base classes of the public functions' results. A result holds its `answer`, and shows only that."""

from typing import TYPE_CHECKING, Any, TypeVar

from rackfabric.base.errors import InputError
from rackfabric.view.answer import Answer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Item = TypeVar("_Item")
_Result = TypeVar("_Result", bound="Showable")


class Showable:
    """Plots itself, and shows itself in a notebook. A result that is only a part of another has no answer."""

    __slots__ = ()
    answer: Answer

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
        from rackfabric.view.plot import figure_of

        if not hasattr(self, "answer"):
            raise InputError("this is a part of a result, and has no plots. Plot the whole result.")
        return figure_of(self.answer.chart(kind), self.answer.caveats)

    def _repr_html_(self) -> str | None:
        from rackfabric.view.report.page import notebook_html

        return notebook_html(self.answer) if hasattr(self, "answer") else None


class Result(Showable):
    """The base of result dataclasses. The answer is in a slot, so that their fields stay the JSON keys."""

    __slots__ = ("answer",)

    def __setstate__(self, state: dict[str, Any] | tuple[dict[str, Any], dict[str, Any]]) -> None:
        # pickle would assign to the slot, which a frozen dataclass refuses.
        fields, slots = state if isinstance(state, tuple) else (state, {})
        for name, value in (fields | slots).items():
            object.__setattr__(self, name, value)


class ResultList(list[_Item], Showable):
    """The base of results that are lists."""


def with_answer(result: _Result, answer: Answer) -> _Result:
    """Give a new result its answer, and return it."""
    object.__setattr__(result, "answer", answer)
    return result
