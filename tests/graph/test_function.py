"""compile_function: state, the forms of its arguments, and its errors."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import LoweringError, T, lib, register_lowering
from accel_opt.graph.library import Apply, Op, module
from accel_opt.graph.residency import Container
from tests.reference import library_function

pytestmark = pytest.mark.device
LARGE = 100_000  # Small arrays are always copied, which hides aliasing.


def counter(size=LARGE):
    state = lib.shared(np.zeros(size, "float32"), "state")
    return state, ao.compile_function([], state, updates={state: state + 1})


def test_outputs_keep_their_form():
    x = T.dscalar()
    assert ao.compile_function([x], x + 1)(1) == 2
    assert ao.compile_function([x], [x, x * 3])(1) == [1, 3]
    assert ao.compile_function([x], {"half": x / 2})(1) == {"half": 0.5}
    assert ao.compile_function([x])(1) == []


def test_state_stays_on_the_device_and_is_donated():
    state, step = counter()
    step()
    before = Container.of(state).array
    step()
    assert before.is_deleted()
    assert state.get_value()[0] == 2


def test_results_are_not_changed_by_later_calls():
    state, step = counter()
    initial = state.get_value(borrow=True)
    results = [step() for _ in range(3)]
    assert [result[-1] for result in results] == [0, 1, 2]
    assert not initial.any()


def test_set_value_and_edits_in_place_are_seen():
    state, step = counter()
    step()
    state.set_value(np.full(LARGE, 10, "float32"))
    assert step()[0] == 10
    state.get_value(borrow=True)[0] = -5
    assert step()[0] == -5


@pytest.mark.parametrize("compiled_first", [True, False])
def test_the_librarys_functions_share_the_state(compiled_first):
    state, step = counter(3)
    if not compiled_first:
        step()
    double = library_function([], state[0] + 0, updates={state: state * 2})
    if compiled_first:
        step()
    assert [double(), step()[0], double(), step()[0]] == [1, 2, 3, 6]


def test_copies_of_a_variable_are_independent():
    state, step = counter(3)
    step()
    copies = [copy.deepcopy(state), pickle.loads(pickle.dumps(state))]
    step()
    assert [c.get_value()[0] for c in copies] == [1, 1]


def test_updates_are_simultaneous_and_share_no_buffers():
    a, b, c = (lib.shared(np.full(LARGE, value)) for value in (1.0, 2.0, 3.0))
    swap = ao.compile_function([], updates=[(a, b), (b, a), (c, a)])
    bump = ao.compile_function([], updates={b: b + 10})
    swap(), bump()
    assert [v.get_value()[-1] for v in (a, b, c)] == [2, 11, 1]


def test_a_stored_input_does_not_alias_the_callers_array():
    state, x = lib.shared(np.zeros(LARGE)), T.dvector()
    store = ao.compile_function([x], updates={state: x})
    for offset in range(8):  # One of these is aligned as XLA likes it.
        array = np.ones(LARGE + 8)[offset : offset + LARGE]
        store(array)
        array[:] = 5
        assert state.get_value()[-1] == 1


def test_givens_and_intermediate_inputs():
    x, y, w = T.dscalar(), T.dscalar(), lib.shared(2.0)
    hidden = x * w
    assert ao.compile_function([y], hidden, givens={x: y + 1, w: 10.0})(2) == 30
    assert ao.compile_function([hidden], hidden + w)(5) == 7


def test_the_users_jax_keeps_its_precision():
    x = T.dscalar()
    assert ao.compile_function([x], x + 1e-12)(1) > 1
    assert not jax.config.jax_enable_x64
    assert jnp.asarray(1.0).dtype == "float32"


class Cube(Op):
    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** 3


def test_an_unknown_op_is_named_until_it_is_registered():
    x = T.dvector()
    with pytest.raises(LoweringError, match="Cube.*register_lowering"):
        ao.compile_function([x], Cube()(x))
    register_lowering(Cube)(lambda op, value: value**3)
    assert ao.compile_function([x], Cube()(x))([2]) == [8]


def test_shapes_that_depend_on_data_are_refused_when_compiling():
    x = T.dvector("x")
    with pytest.raises(LoweringError, match="AdvancedSubtensor.*'x'.*T.switch"):
        ao.compile_function([x], x[x > 0])
    with pytest.raises(LoweringError, match="Nonzero"):
        ao.compile_function([x], x.nonzero()[0])
    until = module("scan.utils").until
    grown, _ = lib.scan(lambda h: (h * 2, until(h.sum() > 9)), outputs_info=x, n_steps=5)
    with pytest.raises(LoweringError, match="until"):
        ao.compile_function([x], grown)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.ones((2, 3))], "Expected 2 arrays.*'obs'.*'action'.*got 1"),
        ([np.ones(3), [0]], r"'obs'.*shape \(any, any\).*\(3,\)"),
        ([np.ones((2, 4)), [0]], r"'obs'\) \(2, 4\).*'w' \(3,\)"),
        ([np.ones((2, 3)), [0.5]], "'action'.*int32"),
        ([np.ones((2, 3)), [2**40]], "'action'.*int32"),
        ([[["a"]], [0]], "'obs'.*float32"),
        ([[[1], [1, 2]], [0]], "'obs'.*rectangular"),
    ],
)
def test_bad_arrays_are_named_and_change_nothing(arrays, message):
    obs, action, w = T.fmatrix("obs"), T.ivector("action"), lib.shared(np.ones(3, "float32"), "w")
    step = ao.compile_function([obs, action], (obs @ w)[action], updates={w: w + 1})
    step(np.ones((2, 3)), [0])
    with pytest.raises((ValueError, TypeError), match=message):
        step(*arrays)
    assert w.get_value().tolist() == [2, 2, 2]


def test_an_assertion_holds_for_shapes_and_for_values():
    x, check = T.fvector("x"), module("raise_op").Assert("two positive values")
    function = ao.compile_function([x], 2 * check(x, T.eq(x.shape[0], 2), (x > 0).all()))
    assert function([1, 2]).tolist() == [2, 4]
    with pytest.raises(AssertionError, match="two positive values"):
        function([1, -2])
    with pytest.raises(ValueError, match="two positive values"):
        function([1, 2, 3])


def test_bad_graphs_are_named():
    x, y, w = T.dscalar("x"), T.dscalar("y"), lib.shared(np.zeros(2), "w")
    with pytest.raises(ValueError, match="needs y"):
        ao.compile_function([x], x + y)
    with pytest.raises(TypeError, match="Only shared variables.*y"):
        ao.compile_function([x], updates={y: x})
    with pytest.raises(TypeError, match="In updates, w is"):
        ao.compile_function([x], updates={w: T.stack([w, w])})
    with pytest.raises(TypeError, match="'w'.*is a shared variable"):
        ao.compile_function([w], w)


def test_compiling_again_and_again_gets_a_warning(caplog, monkeypatch):
    monkeypatch.setattr("accel_opt.graph.program._MANY_COMPILATIONS", 3)
    x = T.dvector()
    total = ao.compile_function([x], x.sum(), log_name="total")
    assert [total(np.ones(n)) for n in (1, 2, 1)] == [1, 2, 1] and not caplog.text
    total(np.ones(3))
    assert "total has now been compiled 3 times" in caplog.text
