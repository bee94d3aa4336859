"""The sums of independent learners in one compiled function."""

import jax
import jax.extend.core
import pytest

from accel_opt.optim.order import in_order
from tests.optim.problems import linear


@pytest.mark.graphless
def test_the_second_sum_needs_the_first_and_takes_no_fault_from_it():
    state = linear()[1].learner().init()
    stage = in_order(lambda state: state._replace(fault=2 * state.fault))

    def both(first, second):
        return stage(state._replace(fault=first)).fault, stage(state._replace(fault=second)).fault

    assert jax.jit(both)(3, 0) == (6, 0)
    program = jax.make_jaxpr(both)(3, 0).jaxpr
    reached = {program.outvars[0]}
    for equation in program.eqns:
        if any(isinstance(used, jax.extend.core.Var) and used in reached for used in equation.invars):
            reached.update(equation.outvars)
    assert program.outvars[1] in reached
