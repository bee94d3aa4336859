"""``ao.train`` on two ranks: callbacks, signals, evaluation, and figures that only some ranks have."""

import pytest

from tests import ranks

pytestmark = pytest.mark.graphless


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.results(2, "tests.experiment.calling_cases", OUT=tmp_path_factory.mktemp("calling"))


def test_evaluation_changes_no_bit_and_all_ranks_get_one_summary(results):
    first, second = results["sync"]
    assert first["summary"] == second["summary"] and len(set(first["digests"])) == 1
    assert [steps for steps, _ in first["scores"]] == [*range(120, 800, 120), 800]
    steps, score = max(first["scores"], key=lambda pair: pair[1])
    assert (first["summary"]["best_steps"], first["summary"]["best_eval_return_mean"]) == (steps, score)


def test_a_callback_on_rank_0_stops_all_and_so_does_its_exception(results):
    first, second = results["sync"]
    assert first["stops"] == ["interrupted", 240, 400, [480, 600, 720, 800]]
    assert second["stops"] == ["interrupted", 240, 400, []]
    assert first["failure"] == "ZeroDivisionError: division by zero"
    assert second["failure"].startswith(f"RankError: The callback on rank 0 raised {first['failure']}")
    assert results["async_callback"] == ["interrupted"] * 2


@pytest.mark.parametrize("case", ["sync_figures", "async_figures"])
def test_ctrl_c_on_one_rank_raises_on_all_and_late_figures_of_any_rank_are_logged(case, results):
    first, second = results[case]
    assert first["interrupted"] == second["interrupted"] == "interrupted" and first["summary"] == second["summary"]
    rows, summary = first["rows"], first["summary"]
    found = {(name, value) for row in rows for name, value in row.items() if name.startswith("episode/")}
    assert found == {("episode/of_0", 5), ("episode/of_1", 6), ("episode/both", 2)}
    assert (summary["status"], summary["best_eval_return_mean"], rows[-1]["eval_return_mean"]) == ("done", 3, 3)
    assert sum("eval_return_mean" in row for row in rows) > 1
