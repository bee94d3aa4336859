"""What a report's settings choose: figures, labels, formats, the aggregate and the tables."""

import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.report import files, latex, sheet, write_report
from accel_opt.experiment.report_settings import ReportSettings, validate_report_settings
from tests.experiment.test_report import Page, make_run, read, undrawn  # noqa: F401
from tests.ranks import ROOT

pytestmark = pytest.mark.graphless
without_pictures = pytest.mark.usefixtures("undrawn")

TEXTS = ["_a $x$ <b>&</b>", "[1] *50% #2 {a}", "*\\input{x} ~^|\"'`", "=a--b,,c\nd", "é λ ß 日"]


def report(folder, **settings):
    return write_report(folder, ReportSettings(**settings))


def command(*words):
    return CliRunner().invoke(main, ["report", *map(str, words)], catch_exceptions=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def make_call(path, settings, seed=0, losses=(4.0, 2.0), returned=(), function="lab:train"):
    """The folder of a trial that is a call of a user's function."""
    path.mkdir(parents=True)
    config = yaml_reader.dump({"format": 1, "function": function, "seed": seed, "settings": settings})
    rows = [{"steps": n, "seconds": n / 4, "loss": loss} for n, loss in enumerate(losses, 1)]
    summary = {"format": 1, "status": "done", "steps": len(rows), "ranks": 1, "seconds": 1.0, "eval_return_mean": None}
    for name in ("trial.yaml", "config.yaml"):
        (path / name).write_text(config)
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (path / "summary.json").write_text(json.dumps(summary | {"figures": {"loss": losses[-1]} | dict(returned)}))


def make_grid(folder, scores):
    """``scores`` has each seed's return by environment and width."""
    for (env, width), returns in scores.items():
        for seed, value in enumerate(returns):
            settings = {"env": {"id": env}, "width": width}
            make_call(folder / f"{env}-{width}-{seed}", settings, seed, (value + 1, value), {"reward": value})


def make_sweep(folder, values, **more):
    trials = {name: {"seed": 0, "ranks": 1, "values": own} for name, own in values.items()}
    (folder / "sweep.json").write_text(json.dumps({"format": 1, "name": "s", "trials": trials} | more))


@pytest.fixture
def calls(tmp_path):
    values = {"a": {"lr": 0.1, "model.width": 64}, "b": {"lr": 0.2, "model.width": 64}}
    for (name, own), losses, accuracy in zip(values.items(), [(4.0, 3.0), (4.0, 1.0)], [0.9, 0.5], strict=True):
        settings = {"lr": own["lr"], "model": {"width": 64}}
        make_call(tmp_path / "trials" / name, settings, losses=losses, returned={"accuracy": accuracy})
    make_sweep(tmp_path, values)
    return tmp_path


@without_pictures
def test_calls_without_a_return_are_listed_and_drawn_but_not_ranked(calls):
    result = command(calls)
    assert "lab:train, unranked" in result.output and "--score NAME" in result.output
    assert read(calls / "ranking.csv", "env", "place", "label", "seeds") == [
        ("lab:train", "", "lr=0.1", "1"),
        ("lab:train", "", "lr=0.2", "1"),
    ]
    assert read(calls / "figures.csv", "figure", "iqm")[:2] == [("loss", "4.0"), ("loss", "3.0")]
    assert [path.name for path in calls.glob("*.png")] == ["figures.png"]


@without_pictures
def test_the_score_comes_from_the_flags_a_file_or_the_sweep(calls):
    def ranking():
        return read(calls / "ranking.csv", "label", "iqm", "metric")[0]

    manifest = json.loads((calls / "sweep.json").read_text())
    stored = ReportSettings(score="loss", goal="min", figures="loss").model_dump(mode="json", exclude_defaults=True)
    (calls / "sweep.json").write_text(json.dumps(manifest | {"report": stored}))
    write_report(calls)
    assert ranking() == ("lr=0.2", "1.0", "loss")
    command(calls, "--goal", "max", "--x", "seconds")
    assert ranking() == ("lr=0.1", "3.0", "loss")
    assert read(calls / "figure-loss-seconds.csv", "seconds", "iqm")[:2] == [("0.25", "4.0"), ("0.5", "3.0")]
    (calls / "paper.yaml").write_text("score: accuracy\nlabels: [{where: {lr: 1e-1}, label: Slow}]")
    command(calls, "--settings", calls / "paper.yaml")
    assert ranking() == ("Slow", "0.9", "accuracy") and not list(calls.glob("figure-*"))
    assert read(calls / "runs.csv", "score") == [("0.9",), ("0.5",)]


@without_pictures
def test_a_figure_that_is_only_logged_scores_by_its_last_tenth_and_a_lost_one_not_at_all(tmp_path):
    make_run(tmp_path / "agent", returns=[(100, 1.0), (185, 4.0), (200, 6.0)], score=99)
    assert report(tmp_path / "agent", score="return_mean").rankings["CartPole-v1"][0].scores == [5]
    make_call(tmp_path / "diverged", {}, losses=(0.1, None))
    diverged = report(tmp_path / "diverged", score="loss", goal="min")
    assert diverged.rankings["lab:train"][0].scores == [] and "had no loss to rank" in diverged.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("figurs: [loss]", "Unknown key 'figurs'. Did you mean 'figures'?"),
        ("labels: [{where: {}, lable: A}]", "Did you mean 'labels.0.label'?"),
        ("[loss]", "must hold keys and values"),
        ("formats: [eps]", "'pdf' or 'svg'"),
        ("figures: [los]", "Unknown figure 'los'. Did you mean 'loss'?"),
        ("figures: [accuracy]", "Unknown figure 'accuracy'"),
        ("score: acuracy", "Did you mean 'accuracy'?"),
        ("figure_labels: {lose: L}", "`figure_labels` names what no run has"),
        ("environments: {Pong: P}", "Unknown environment 'Pong'"),
        ("environments: {'lab:train': {bounds: [1, 1]}}", "low below high"),
        ("labels: [{where: {lr: 0.3}, label: A}]", "'A' matches no run. None has lr: 0.3. They have 0.1, 0.2."),
        ("labels: [{where: {model: {widht: 64}}, label: A}]", "Did you mean 'model.width'?"),
        ("labels: [{where: {model.width: 64}, label: A}]", "both lr=0.1 and lr=0.2. Add to its `where` what tells"),
        ("labels: [{where: {lr: 0.1}, label: A}, {where: {lr: 0.1}, label: B}]", "'A' and 'B' are ambiguous"),
    ],
)
@without_pictures
def test_settings_that_do_not_fit_are_refused_before_any_file_changes(calls, text, message):
    (calls / "paper.yaml").write_text(text)
    write_report(calls)
    before = contents(calls)
    result = command(calls, "--settings", calls / "paper.yaml")
    assert result.exit_code == 1 and message in result.output
    assert contents(calls) == before


def test_the_manuals_settings_are_valid_and_survive_being_stored():
    [text] = re.findall(r"```text\n(score:.*?)```", (ROOT / "docs/reports.md").read_text(), re.DOTALL)
    settings = validate_report_settings(yaml_reader.parse(text, "it"), "it")
    stored = json.loads(json.dumps(settings.model_dump(mode="json", exclude_defaults=True)))
    assert stored.keys() == ReportSettings.model_fields.keys() - {"goal", "x"}
    assert ReportSettings.model_validate(stored) == settings


@without_pictures
def test_tuned_bases_are_joined_by_their_agent_or_by_labels(tmp_path):
    bases = {"ppo_cartpole": 500, "ppo_acrobot": -400, "dqn_cartpole": 100, "dqn_acrobot": -100}
    for base, score in bases.items():
        make_run(tmp_path / "trials" / base, base=base, score=score)
    make_sweep(tmp_path, {base: {"base": base} for base in bases})
    joined, normalized = write_report(tmp_path).notes
    assert "differ by environment: agent.name=dqn, agent.name=ppo" in joined and "worst finished run" in normalized
    assert read(tmp_path / "aggregate.csv", "label", "iqm") == [("agent.name=dqn", "0.5"), ("agent.name=ppo", "0.5")]

    entries = [({"base": "ppo_cartpole"}, "Z"), ({"agent": {"name": "dqn"}}, "A"), ({"base": "ppo_acrobot"}, "Z")]
    envs = {"CartPole-v1": {"label": "Pole", "bounds": [0, 500]}, "Acrobot-v1": {"bounds": [-500, 0]}}
    assert not report(tmp_path, labels=[{"where": w, "label": name} for w, name in entries], environments=envs).notes
    labels, iqms = zip(*read(tmp_path / "aggregate.csv", "label", "iqm"), strict=True)
    assert labels == ("Z", "A") and list(map(float, iqms)) == pytest.approx([(1 + 0.2) / 2, (0.2 + 0.8) / 2])
    assert read(tmp_path / "improvement.csv", "label", "over", "probability") == [("Z", "A", "0.5")]
    assert read(tmp_path / "table.csv", "label", "Pole iqm") == [("Z", "500.0"), ("A", "100.0")]
    assert "Pole & {\\boldmath$500.0$} {\\scriptsize (1)} & $100.0$" in (tmp_path / "table.tex").read_text()


@without_pictures
def test_two_agents_with_an_environment_each_are_not_one_setting(tmp_path):
    for base in ("ppo_cartpole", "dqn_acrobot"):
        make_run(tmp_path / base, base=base, score=1)
    assert "There is no aggregate" in write_report(tmp_path).notes[0]
    assert not (tmp_path / "aggregate.csv").exists()


@without_pictures
def test_aggregates_are_over_the_same_environments_and_say_what_they_leave_out(tmp_path):
    scores = {("A", 1): [0, 0], ("B", 1): [2, 2], ("C", 1): [7], ("A", 2): [4], ("B", 2): [0, 0, 0], ("A", 3): [8]}
    make_grid(tmp_path, scores)
    notes = " ".join(report(tmp_path, score="loss", goal="min").notes)
    assert "leaves out C," in notes and "width=3 (none in B)" in notes and "too narrow: width=2" in notes
    assert read(tmp_path / "normalization.csv", "env", "low", "high") == [("A", "0.0", "8.0"), ("B", "0.0", "2.0")]
    labels, iqms, runs = zip(*read(tmp_path / "aggregate.csv", "label", "iqm", "runs"), strict=True)
    assert labels == ("width=2", "width=1") and runs == ("4", "4")
    assert list(map(float, iqms)) == pytest.approx([0.75, 0.5])
    assert ("width=1", "0.0", "0.5") in read(tmp_path / "profiles.csv", "label", "threshold", "share")


def test_a_setting_keeps_its_colour_where_the_ranking_is_reversed(tmp_path):
    make_grid(tmp_path, {("A", 1): [9], ("A", 2): [1], ("B", 1): [1], ("B", 2): [9]})
    report(tmp_path, score="loss", figures="loss")
    pixels = matplotlib.image.imread(tmp_path / "figure-loss-steps.png")[..., :3] * 255

    def height(half, colour):
        return np.median(np.nonzero(np.abs(half - colour).max(axis=2) < 16)[0])

    blue, orange = (0x00, 0x72, 0xB2), (0xE6, 0x9F, 0x00)
    left, right = np.array_split(pixels, 2, axis=1)
    assert height(left, blue) < height(left, orange) and height(right, blue) > height(right, orange)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A report in every format, with labels that are markup in one language or another."""
    folder = tmp_path_factory.mktemp("awkward")
    make_grid(folder, {("A", width): [width, width + 1] for width in range(len(TEXTS))})
    settings = {
        "score": "loss",
        "formats": ["pdf", "svg"],
        "labels": [{"where": {"width": width}, "label": text} for width, text in enumerate(TEXTS)],
        "environments": {"A": "$<A>$"},
        "figure_labels": {"loss": "$L_2$ & co"},
    }
    (folder / "paper.yaml").write_text(json.dumps(settings))
    assert command(folder, "--settings", folder / "paper.yaml").exit_code == 0
    return folder


def test_labels_stay_text_in_pictures_and_on_the_page(awkward):
    shown = [text.replace("\n", "\\n") for text in TEXTS]
    texts = [node.text for node in ElementTree.parse(awkward / "figure-loss-steps.svg").findall(".//{*}text")]
    assert texts[-len(shown) :] == shown and {"$<A>$", "$L_2$ & co"} <= set(texts)
    page = Page(awkward / "report.html")
    assert set(shown) <= set(page.texts) and "b" not in dict(page.tags)
    assert read(awkward / "table.csv", "label")[3] == ("'" + shown[3],)


def test_pdfs_embed_truetype_and_another_process_writes_the_same_bytes(awkward, tmp_path):
    before, copy = contents(awkward), tmp_path / awkward.name
    assert b"/FontFile2" in before["ranking.pdf"] and b"/Type3" not in before["ranking.pdf"]
    shutil.copytree(
        awkward, copy, ignore=lambda path, names: set(before) - {"paper.yaml"} if path == str(awkward) else []
    )
    words = [sys.executable, "-m", "accel_opt", "report", copy, "--settings", copy / "paper.yaml"]
    subprocess.run(words, check=True, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True)
    assert contents(copy) == before


def test_a_long_label_breaks_between_its_parts_and_keeps_its_end():
    assert sheet.fitted("optimizer_learning_rate=0.001776 n=2", 1.6, 3) == "optimizer_learning_rate=\n0.001776 n=2"
    assert re.fullmatch("x+…x+7", sheet.fitted("x" * 500 + "7", 1.0))


def test_latex_gets_every_special_letter_escaped():
    assert list(map(latex.escape, TEXTS)) == [
        r"\_a \$x\$ \textless{}b\textgreater{}\&\textless{}/b\textgreater{}",
        r"{[}1{]} {*}50\% \#2 \{a\}",
        r"{*}\textbackslash{}input\{x\} \textasciitilde{}\textasciicircum{}\textbar{}\texttt{\char34}"
        r"\textquotesingle{}\textasciigrave{}",
        r"=a-{}-b,{},c\textbackslash{}nd",
        r"\'{e} \ensuremath{\lambda} \ss{} \reportchar{65E5}{日}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_the_table_and_any_letter(awkward, tmp_path):
    shutil.copy(awkward / "table.tex", tmp_path)
    letters = latex.escape(" ".join(map(chr, [*range(0x500), *range(0x2000, 0x2300)])))
    body = rf"\input{{table}}\newcommand{{\reportchar}}[2]{{}} {letters}"
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}", "utf-8")
    result = subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "paper"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stdout[-2000:]


def test_figures_that_are_constant_or_have_diverged_are_drawn(tmp_path):
    for seed, losses in enumerate([(1e-300, 1e140, 1.7e308), (-1.7e308, 1e100), (0.0, 0.0)]):
        make_call(tmp_path / str(seed), {"long" * 50: seed // 2}, seed, losses)
    report(tmp_path, score="loss", figures=[{"name": "loss", "scale": "log"}, {"name": "loss"}])
    for name in ("figure-loss-steps", "figure-loss-steps-2", "ranking"):
        assert np.ptp(matplotlib.image.imread(tmp_path / f"{name}.png")[..., :3], axis=2).max() > 0.2


@without_pictures
def test_a_report_removes_its_stale_files_and_none_of_the_users(calls):
    own = {"ranking.png": b"mine", "figures.svg": b"mine", "figure-mine-steps.pdf": b"mine"}
    for name, data in own.items():
        (calls / name).write_bytes(data)
    assert "ranking.png is not from this report" in report(calls, score="loss", formats="pdf").notes[0]
    assert (calls / "ranking.pdf").exists() and (calls / "figure-loss-steps.pdf").exists()
    own |= {"table.tex": b"edited", "figures.pdf": b"edited"}
    for name in ("table.tex", "figures.pdf"):
        (calls / name).write_bytes(own[name])
    assert "table.tex is not from this report" in write_report(calls).notes[-1]
    assert own.items() <= contents(calls).items()
    assert sorted(path.name for path in calls.glob("*.pdf")) == ["figure-mine-steps.pdf", "figures.pdf"]

    (calls / "report.html").write_text("mine")
    before = contents(calls)
    with pytest.raises(ConfigError, match="report.html is not a report's"):
        report(calls, score="accuracy")
    assert contents(calls) == before


@without_pictures
def test_files_are_known_again_without_a_record_and_after_a_kill(calls, monkeypatch):
    report(calls, score="loss")
    for name in (".report-files.json", "table.tex", "table.csv"):  # Release 0.1.0 wrote none of these.
        (calls / name).unlink()
    assert len(write_report(calls).notes) == 1 and not (calls / "ranking.png").exists()

    def killed(path, data, write=files.write_atomically):
        if path.name == "table.csv":
            raise KeyboardInterrupt
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_atomically", killed)
        report(calls, score="accuracy")
    assert report(calls, score="loss").notes == []


@without_pictures
def test_a_thousand_trials_give_a_small_page_and_whole_tables(tmp_path):
    for number in range(1000):
        make_call(tmp_path / str(number), {"lr": number // 4}, number % 2, (number, number))
        if number % 4 == 3:
            (tmp_path / f"{number}/summary.json").write_text(json.dumps({"status": "failed", "error": "x" * 10_000}))
    notes = report(tmp_path, score="loss").notes
    assert len(notes) < 10 and (tmp_path / "report.html").stat().st_size < 120_000
    said = {"The first 50 of 250 rows. ranking.csv has all.", "The first 100 of 1,000 rows. runs.csv has all."}
    assert said <= set(Page(tmp_path / "report.html").texts)
    assert [len(read(tmp_path / f"{name}.csv")) for name in ("runs", "ranking", "table")] == [1000, 250, 250]
    assert "The first 40 of 250 settings" in (tmp_path / "table.tex").read_text()
