"""A definition of options is checked, and becomes a function's keyword arguments and its help."""

from inspect import Parameter, signature
from typing import Annotated, TypedDict, Unpack

import numpy as np
import pytest

from rackfabric import InputError
from rackfabric.base.options import Option, checked, pick, takes_options


class Paint(TypedDict, total=False):
    coats: Annotated[int | None, Option("Layers of paint.", left_out="enough", between=(1, 3))]
    base_colour: Annotated[str, Option("Its colour.", default="off-white", choices=("off-white", "red"))]
    primed: Annotated[bool, Option("Prime it first.", default=True)]
    glossy: Annotated[bool, Option("Varnish it.", default=False)]


DEFAULTS = {"coats": None, "base_colour": "off-white", "primed": True, "glossy": False}


@takes_options
def paint(wall: str, **options: Unpack[Paint]):
    """Paint a wall.

    Parameters
    ----------
    wall
        Which one.
    **options
        To be
        replaced.

    Examples
    --------
    """
    return wall, options


def test_a_function_gets_every_option_with_defaults_filled_in():
    assert paint("north") == ("north", DEFAULTS)
    assert paint(wall="east", primed=False, coats=2) == ("east", DEFAULTS | {"primed": False, "coats": 2})


def test_an_unknown_option_is_refused_as_python_refuses_any_unknown_argument():
    with pytest.raises(TypeError, match=r"paint\(\) got an unexpected keyword argument 'coat'"):
        paint("north", coat=2)


def test_the_signature_spells_out_each_option_as_a_typed_keyword():
    wall, *options = signature(paint).parameters.values()
    assert wall.name == "wall"
    assert {option.name: option.default for option in options} == DEFAULTS
    assert [option.annotation for option in options] == [int | None, str, bool, bool]
    assert {option.kind for option in options} == {Parameter.KEYWORD_ONLY}


def test_help_has_an_entry_for_each_option_with_its_choices_and_default():
    assert paint.__doc__.splitlines()[4:-2] == [
        "wall",
        "    Which one.",
        "coats",
        "    Layers of paint.  [default: enough]",
        "base_colour : {'off-white', 'red'}",
        "    Its colour.  [default: off-white]",
        "primed",
        "    Prime it first.  [default: on]",
        "glossy",
        "    Varnish it.",
        "",
    ]


def test_pick_leaves_out_the_options_of_other_definitions():
    assert pick(Paint, {"coats": 0, "ladder": True}) == DEFAULTS | {"coats": 0}


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ({"coats": 1}, {"coats": 1}),
        ({"coats": np.int64(3)}, {"coats": 3}),
        ({"base_colour": "RED"}, {"base_colour": "red"}),
        ({"base_colour": None}, {}),
    ],
)
def test_a_good_value_comes_back_in_its_one_form(given, taken):
    assert repr(checked(Paint, given)) == repr(DEFAULTS | taken)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(({"coats": bad}, f"coats is {bad}. Give a whole number from 1 to 3") for bad in (0, 4, 1.5, True)),
        ({"base_colour": "redd"}, "base colour 'redd'.*Did you mean 'red'"),
        ({"primed": "no"}, "primed must be true or false"),
        ({"primed": 0}, "primed must be true or false"),
    ],
)
def test_a_bad_value_is_refused_by_its_name(given, message):
    with pytest.raises(InputError, match=message):
        checked(Paint, given)
