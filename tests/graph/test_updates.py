"""Default updates: leaving them out, and those of clones."""

import pytest

import accel_opt as ao
from accel_opt.graph import T, lib

pytestmark = pytest.mark.filterwarnings("ignore:Setting default_update")


@pytest.mark.parametrize(("choice", "wanted"), [("none", [1, 1]), ("all", [0, 0]), ("first", [0, 1])])
def test_default_updates_can_be_left_out(choice, wanted):
    counts = [lib.shared(0), lib.shared(0)]
    for count in counts:
        count.default_update = count + 1
    left_out = {"none": False, "all": True, "first": counts[:1]}[choice]
    ao.compile_function([], counts[0] + counts[1], no_default_updates=left_out)()
    assert [count.get_value() for count in counts] == wanted


def test_what_is_left_out_must_be_shared_variables():
    with pytest.raises(TypeError, match="no_default_updates must be"):
        ao.compile_function([], [], no_default_updates=[T.scalar()])


def appending(digits, digit):
    twin = digits.clone()
    twin.default_update = 10 * twin + digit
    return twin


def test_the_default_updates_of_clones_follow_one_another():
    digits, x = lib.shared(9, "digits"), T.lscalar()
    twins = [appending(digits, x + n) for n in range(3)]
    assert ao.compile_function([x], twins[::-1])(1) == [9, 9, 9]
    assert digits.get_value() == 9123


def test_an_update_beside_that_of_a_clone_is_refused():
    digits = lib.shared(9, "digits")
    with pytest.raises(ValueError, match="digits has an entry in updates"):
        ao.compile_function([], appending(digits, 1), updates={digits: 0})
