import numpy as np
import pytest
from scipy import sparse

import rackfabric.solver
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.solver import finish_times

GOOD = {"usage": [[1, 1, 0], [1, 0, 1]], "capacity": [10, 4], "size": [10, 40, 6]}
FORMS = [getattr(sparse, f"{name}_array") for name in ("csc", "csr", "coo", "lil", "dok", "dia", "bsr")]


def test_only_finish_times_is_public():
    assert rackfabric.solver.__all__ == ["finish_times"]


@pytest.mark.parametrize("form", [*FORMS, sparse.csc_matrix, sparse.csr_matrix, np.array])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32, float])
def test_any_matrix_of_real_numbers_will_do(form, dtype):
    usage = form(np.array(GOOD["usage"], dtype))
    assert finish_times(usage, (10, 4), np.array([10, 40, 6], np.uint8)) == pytest.approx([4, 5, 3])


def test_repeated_small_integers_add_up_without_wrapping():
    usage = sparse.coo_array((np.array([100, 100], np.int8), ([0, 0], [0, 0])))
    assert finish_times(usage, [50], [1]) == pytest.approx([4])


@pytest.mark.parametrize("flows", [2, 1000], ids=["numpy", "compiled"])
def test_nothing_given_is_changed(flows):
    # Each column is unsorted, with a repeated entry and a stored zero.
    arrays = [np.tile([0.5, 0, 0.5], flows), np.tile([1, 0, 1], flows), 3 * np.arange(flows + 1)]
    usage = sparse.csc_array(tuple(arrays))
    vectors = [np.array([0.0, 1.0]), np.arange(1.0, flows + 1), np.zeros(flows)]
    for array in (usage.data, usage.indices, usage.indptr, *vectors):
        array.flags.writeable = False
    assert finish_times(usage, *vectors).max() == pytest.approx(flows * (flows + 1) / 2)
    assert usage.nnz == 3 * flows


def test_no_flows_and_no_resources():
    assert finish_times(sparse.csc_array((2, 0)), [1, 1], []).shape == (0,)
    assert list(finish_times(sparse.csc_array((0, 2)), [], [5, 5], [0, 3])) == [0, 3]
    assert list(finish_times(sparse.csc_array((0, 999)), [], np.ones(999), range(999))) == list(range(999))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("usage", [[1, 1, 0], [1, 0, -1]], r"usage\[1, 2\] is -1"),
        ("usage", sparse.csc_array([[1, np.nan, 0], [1, 0, 1]]), r"usage\[0, 1\] is nan"),
        ("usage", sparse.csr_array([[1, np.inf, 0], [1, 0, 1]]), r"usage\[0, 1\] is inf"),
        ("usage", sparse.coo_array(([2, -1], ([1, 1], [2, 2]))), r"usage\[1, 2\] is -1"),
        ("usage", sparse.csc_array([[1j, 1, 0], [1, 0, 1]]), "complex"),
        ("usage", sparse.csc_array(([1.0], [7], [0, 1, 1, 1]), shape=(2, 3)), "usage is not a valid"),
        ("usage", [1, 1, 1], "resources x flows"),
        ("usage", [[1, 1, 0], [1]], "usage is not made of real numbers"),
        ("usage", None, "usage is not made of real numbers"),
        ("capacity", [10, 4, 1], "usage has 2 resources"),
        ("capacity", 10, "usage has 2 resources"),
        ("capacity", [10, -4], r"capacity\[1\] is -4"),
        ("capacity", [np.nan, 4], r"capacity\[0\] is nan"),
        ("capacity", [1e-320, 4], "from 1e-80 to 1e"),
        ("capacity", ["10", "4"], "capacity is not made of real numbers"),
        ("size", [[10, 40, 6]], "usage has 3 flows"),
        ("size", [10, np.inf, 6], r"size\[1\] is inf"),
        ("size", [10, 40, -6], r"size\[2\] is -6"),
        ("size", [10, None, 6], r"size\[1\] is nan"),
        ("size", [10, 10**400, 6], "size is not made of real numbers"),
        ("start", [0, 0], "usage has 3 flows"),
        ("start", [0, -1, 0], r"start\[1\] is -1"),
        ("start", [0, np.inf, 0], r"start\[1\] is inf"),
        ("tolerance", -0.1, "tolerance is -0.1"),
        ("tolerance", 1, "tolerance is 1"),
        ("tolerance", np.nan, "tolerance is nan"),
        ("tolerance", [0.1, 0.2], "one number"),
    ],
)
def test_bad_input_is_named(name, value, message):
    with pytest.raises(InputError, match=message):
        finish_times(**{**GOOD, name: value})


def test_a_flow_with_bytes_on_a_dead_resource_has_no_answer():
    with pytest.raises(NoAnswerError, match=r"flow 2 can never finish: it crosses resource 1\b"):
        finish_times(GOOD["usage"], [10, 0], [0, 40, 6])
    assert list(finish_times(GOOD["usage"], [10, 0], [0, 40, 0])) == [0, 4, 0]
