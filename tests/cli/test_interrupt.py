"""Ctrl-C ends a command quietly, however it arrives."""

import sys
from importlib import import_module

import pytest

app = import_module("rackfabric.cli.app")


@pytest.mark.parametrize(
    ("cause", "ending"), [(KeyboardInterrupt(), SystemExit), (ValueError(), SystemError)]
)
def test_an_interrupt_that_numba_wraps_is_an_interrupt_and_other_errors_are_not(monkeypatch, cause, ending):
    def compiled_call(prog_name):
        raise SystemError("returned a result with an exception set") from cause

    monkeypatch.setattr(app, "app", compiled_call)
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    with pytest.raises(ending) as ended:
        app.main()
    assert getattr(ended.value, "code", 130) == 130
