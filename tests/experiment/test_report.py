"""Reports on folders whose right figures are known."""

import base64
import csv
import html.parser
import io
import json

import matplotlib.image
import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

from accel_opt.cli import main
from accel_opt.experiment import yaml_reader
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.report import sheet, write_report
from accel_opt.experiment.report.curves import learning_curve
from accel_opt.experiment.report.statistics import estimate
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.plan import load_plan
from tests.experiment.test_rank_times import EVEN, LATE, fill

pytestmark = pytest.mark.graphless

TIME = {"environment": 4.0, "inference": 1.0, "gradient": 3.0, "communication": 1.5, "waiting": 0.5, "other": 0.0}


def make_run(
    path, *overrides, score=None, returns=((100, 1.0), (200, 2.0)), status="done", base="ppo_cartpole", **more
):
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.yaml").write_text(yaml_reader.dump(load_config(base, overrides).model_dump(mode="json")))
    rows = [{"steps": steps, "episodes": int(value is not None), "return_mean": value} for steps, value in returns]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"steps": 9')
    if status:
        summary = {"format": 1, "status": status, "steps": 200, "ranks": 1, "eval_return_mean": score}
        (path / "summary.json").write_text(json.dumps(summary | more))


def read(path, *columns):
    with path.open(newline="", encoding="utf-8") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr(sheet, "render", lambda draw, width, kinds: {kind: kind.encode() for kind in kinds})


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 13])
def test_the_interquartile_mean_is_scipys(count, rng):
    values = rng.exponential(size=(count, 3))
    np.testing.assert_allclose(estimate(values)[0], stats.trim_mean(values, 0.25))


def test_the_interval_is_scipys_bootstrap(rng):
    values = rng.exponential(size=30)
    reference = stats.bootstrap([values], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile")
    low, high = reference.confidence_interval
    np.testing.assert_allclose(estimate(values[:, None])[1:, 0], [low, high], atol=0.08 * (high - low))


def test_missing_values_are_left_out_and_one_run_has_no_interval():
    values = np.array([[1, 5, np.nan], [3, np.nan, np.nan]])
    np.testing.assert_array_equal(estimate(values), [[2, 5, np.nan], [1, np.nan, np.nan], [3, np.nan, np.nan]])


def test_curves_meet_at_equal_steps_and_end_with_their_runs():
    often = np.array([(steps, steps, 1) for steps in (100, 200, 300, 400)], float)
    seldom = np.array([(100, 0, 1), (300, 100, 1)], float)
    curve = learning_curve([often, seldom, np.empty((0, 3))])
    assert curve.x.tolist() == [100, 200, 300, 400] and curve.runs.tolist() == [2, 2, 2, 1]
    assert curve.centre.tolist() == [50, 125, 200, 400]


def test_a_dense_log_is_averaged_by_episodes():
    steps = np.arange(1, 20_001)
    curve = learning_curve([np.stack([steps, steps % 2 * 8, 1 + steps % 2 * 2], axis=1).astype(float)])
    assert len(curve.x) == 100
    np.testing.assert_allclose(curve.centre, 6, atol=0.05)


def test_the_ranking_counts_seeds_and_failures_and_resists_an_outlier(tmp_path, undrawn):
    for seed, score in enumerate([10, 20, 30, 1000]):
        make_run(tmp_path / f"a{seed}", f"seed={seed}", "agent.epochs=1", score=score, time=TIME)
    for seed, score in enumerate([40, 60]):
        time = TIME | {"waiting": seed}
        make_run(tmp_path / f"deep/b{seed}", f"seed={seed}", f"log.every_steps={seed + 1}", score=score, time=time)
    make_run(tmp_path / "broken", "seed=2", status="failed", error="OSError: no")
    make_run(tmp_path / "killed", "seed=3", status=None)
    make_run(tmp_path / "hopeless", "agent.epochs=2", status="failed", returns=[])
    make_run(tmp_path / "elsewhere", base="ppo_acrobot", score=-90)

    result = CliRunner().invoke(main, ["report", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 0 and "40 to 60" in result.output
    assert read(tmp_path / "ranking.csv", "env", "place", "agent.epochs", "iqm", "seeds", "failures", "unfinished")[
        1:
    ] == [
        ("CartPole-v1", "1", "20", "50.0", "2", "1", "1"),
        ("CartPole-v1", "2", "1", "25.0", "4", "0", "0"),
        ("CartPole-v1", "", "2", "", "0", "1", "0"),
    ]
    assert read(tmp_path / "ranking.csv", "env", "place", "iqm", "low")[0] == ("Acrobot-v1", "1", "-90.0", "")
    assert read(tmp_path / "time.csv", "label", "gradient", "waiting")[0] == ("epochs=20", "3.0", "0.5")
    assert ("epochs=20", "200", "2.0", "4") in read(tmp_path / "curves.csv", "label", "steps", "iqm", "seeds")
    assert ("broken", "failed", "OSError: no") in read(tmp_path / "runs.csv", "folder", "state", "error")
    assert "OSError: no" in Page(tmp_path / "report.html").texts


def test_users_text_stays_text_and_the_page_needs_nothing_else(tmp_path):
    texts = ["<script>alert(1)</script>", '=HYPERLINK("a","b")', "$\\frac{$ _日本", "-1+2", 'a,"b"\r\n@c']
    for number, text in enumerate(texts):
        make_run(tmp_path / f"+{number}", f"env.kwargs.@x={json.dumps(text)}", score=-number, time=TIME)
    make_run(tmp_path / "<b>", "env.kwargs.@x=-1+2", "seed=1", status="failed", error="=<img src=x onerror=y>")
    page = Page(write_report(tmp_path).page)

    assert {f"@x={texts[0]}", "<b>", "=<img src=x onerror=y>"} <= set(page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link", "a", "iframe"}
    sources = [attrs["src"] for _, attrs in page.tags if "src" in attrs]
    embedded = [base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in sources]
    assert embedded == [(tmp_path / f"{name}.png").read_bytes() for name in ("ranking", "curves", "time")]
    for png in embedded:  # Each has marks in colour, and not just its axes.
        assert (np.ptp(matplotlib.image.imread(io.BytesIO(png))[..., :3], axis=2) > 0.2).sum() > 200

    values = [texts[0], "'" + texts[1], texts[2], "'-1+2", 'a,"b"\\r\\n@c']
    scores = ["0.0", "-1.0", "-2.0", "-3.0", "-4.0"]
    assert read(tmp_path / "ranking.csv", "env.kwargs.@x", "iqm") == list(zip(values, scores, strict=True))
    for file in tmp_path.glob("*.csv"):
        for cell in (cell for row in csv.reader(file.read_text(encoding="utf-8").splitlines()) for cell in row):
            assert not cell.startswith(("=", "+", "@", "-")) or cell in scores


def test_each_ranks_time_is_shown_and_a_slow_one_named_also_while_the_run_goes(tmp_path):
    make_run(tmp_path / "even", returns=[], time=TIME, ranks=2)
    make_run(tmp_path / "=<b>", "seed=1", returns=[], status=None)
    fill(tmp_path / "even", [EVEN, EVEN])
    fill(tmp_path / "=<b>", [EVEN, LATE])
    report = write_report(tmp_path)
    assert read(tmp_path / "ranks.csv", "folder", "rank", "environment", "waiting", "slow") == [
        ("even", "0", "10.0", "0.0", "false"),
        ("even", "1", "10.0", "0.0", "false"),
        ("'=<b>", "0", "6.0", "7.0", "false"),
        ("'=<b>", "1", "13.0", "0.0", "true"),
    ]
    page = Page(report.page)
    assert report.notes[-1].startswith("=<b>: Rank 1 keeps the others waiting for 70%")
    assert {report.notes[-1], "13"} <= set(page.texts) and "b" not in dict(page.tags)
    png = base64.b64encode((tmp_path / "ranks.png").read_bytes()).decode()
    assert any(attrs.get("src", "").endswith(png) for _, attrs in page.tags)


def test_evaluations_and_all_other_figures_are_drawn_from_the_rows_that_have_them(tmp_path):
    for seed in (0, 1):
        make_run(tmp_path / str(seed), f"seed={seed}")
        rows = [
            {"steps": 100, "entropy": 1 + seed, "skipped_updates": 0, "eval_return_mean": 10 * seed},
            {"steps": 200, "entropy": None, "skipped_updates": 0} | ({"episode/$won": 0.0} if seed else {}),
            {"steps": 300, "entropy": 0.5, "eval_return_mean": 30},
        ]
        (tmp_path / f"{seed}/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    page = Page(write_report(tmp_path).page)
    assert read(tmp_path / "evaluation.csv", "steps", "iqm") == [("100", "5.0"), ("300", "30.0")]
    assert read(tmp_path / "figures.csv", "figure", "steps", "iqm", "seeds") == [
        ("entropy", "100", "1.5", "2"),
        ("entropy", "300", "0.5", "2"),
        ("episode/$won", "200", "0.0", "1"),
    ]
    embedded = [base64.b64decode(attrs["src"].partition(",")[2]) for _, attrs in page.tags if "src" in attrs]
    assert embedded == [(tmp_path / f"{name}.png").read_bytes() for name in ("evaluation", "figures")]


def test_a_sweeps_report_knows_the_trials_that_never_began(tmp_path, undrawn):
    folder = SweepFolder(tmp_path / "out")
    for rates in ["[0.5]", "[0.1, 0.2]"]:  # The first is dropped before it has run.
        (tmp_path / "s.yaml").write_text(f"base: ppo_cartpole\ngrid: {{optimizer.learning_rate: {rates}}}\nseeds: 2")
        with folder.claimed(plan := load_plan(tmp_path / "s.yaml")):
            pass
    make_run(folder.trial(plan.trials[0].id).path, "optimizer.learning_rate=0.1", score=7)
    folder.trial(plan.trials[1].id).record_failure("Ended by signal 9")
    write_report(tmp_path)
    assert read(tmp_path / "ranking.csv", "label", "seeds", "failures", "unfinished") == [
        ("learning_rate=0.1", "1", "0", "1"),
        ("learning_rate=0.2", "0", "1", "1"),
    ]


def test_one_run_without_an_evaluation_is_scored_by_the_end_of_its_training(tmp_path, undrawn):
    make_run(tmp_path, returns=[(100, 1.0), (185, 4.0), (190, None), (200, 6.0)])
    write_report(tmp_path)
    assert read(tmp_path / "ranking.csv", "label", "iqm", "metric") == [("ppo", "5.0", "train_return")]
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["curves.png", "ranking.png"]

    make_run(tmp_path, returns=[(100, None)], status=None)
    (tmp_path / "summary.json").unlink()
    assert "No run has logged an episode." in Page(write_report(tmp_path).page).texts
    assert not list(tmp_path.glob("*.png"))


def test_labels_hold_what_tells_the_groups_apart(tmp_path, undrawn):
    for name, base, ranks in [("a", "ppo", 1), ("b", "ppo", 2), ("c", "dqn", 1)]:
        make_run(tmp_path / name, base=f"{base}_cartpole", ranks=ranks, score=1)
    [groups] = write_report(tmp_path).rankings.values()
    expected = ["agent.name=dqn ranks=1", "agent.name=ppo ranks=1", "agent.name=ppo ranks=2"]
    assert [(group.place, group.label) for group in groups] == [(1, label) for label in expected]


def test_doubtful_runs_are_pointed_out(tmp_path, undrawn):
    for name in "abcd":
        make_run(tmp_path / name, score=1, format=2 if name == "d" else 1)
    (tmp_path / "c/config.yaml").write_text("a: [")
    (tmp_path / "again").symlink_to("a")
    (tmp_path / "loop").symlink_to(".")
    report = write_report(tmp_path)
    unreadable, newer, twice = report.notes
    assert unreadable.startswith("c is left out") and "format 2" in newer and "several runs have the seed 0" in twice
    assert set(report.notes) <= set(Page(report.page).texts) and len(read(tmp_path / "runs.csv")) == 2


def test_a_folder_without_runs_gets_a_message_and_no_files(tmp_path):
    for path, message in [(tmp_path, "holds no run"), (tmp_path / "absent", "is not a folder")]:
        result = CliRunner().invoke(main, ["report", str(path)])
        assert result.exit_code == 1 and message in result.output
    assert not list(tmp_path.iterdir())
