"""What report.html says, section by section."""

import collections
from collections.abc import Mapping, Sequence

from accel_opt.experiment.rank_times import ACTIVITIES
from accel_opt.experiment.report.aggregate import MOST_PAIRED, Aggregate
from accel_opt.experiment.report.groups import Group
from accel_opt.experiment.report.page import MOST_ROWS, Page, number
from accel_opt.experiment.report.study import Study
from accel_opt.experiment.sweep import labels

RANKING_HEADER = ("#", "settings", "IQM", "95% interval", "seeds", "failures", "unfinished", "steps/s")
AGGREGATE_HEADER = ("settings", "IQM", "95% interval", "runs")
# The rankings of all environments share so many rows.
_MOST_RANKED_ROWS, _MOST_RANKINGS = 300, 60
_MOST_SHARED_KEYS = 200


def render(study: Study, pictures: Mapping[str, bytes], notes: Sequence[str]) -> bytes:
    page = Page(study.title, pictures)
    done, failed = (sum(group.count(state) for group in study.groups) for state in ("done", "failed"))
    counts = f"{done:,} done, {failed:,} failed, {len(study.runs) - done - failed:,} unfinished"
    page.paragraph(f"Runs: {counts}. Settings: {len(study.settings):,}.")
    for note in notes:
        page.paragraph(note, "warning")
    _search(page, study)
    for section in (_across_environments, _ranking, _own_figures, _curves, _diagnostics, _time, _failures, _details):
        section(page, study)
    return page.encode()


def _with_interval(estimate: Sequence[float]) -> list[str]:
    centre, low, high = map(number, estimate)
    return [centre, f"{low} to {high}" if low else ""]


def ranking_rows(groups: Sequence[Group]) -> list[list[str]]:
    rows = []
    for group in groups:
        counts = map(str, (group.seeds, group.count("failed"), group.unfinished))
        rate = f"{group.steps_per_second:,.0f}" if group.steps_per_second else ""
        rows.append([str(group.place or ""), group.label, *_with_interval(group.score), *counts, rate])
    return rows


def aggregate_rows(aggregate: Aggregate) -> list[list[str]]:
    return [[s.label, *_with_interval(iqm), f"{aggregate.runs(s):,}"] for s, iqm in aggregate.iqms.items()]


def _has_agents(study: Study) -> bool:
    """A user's function is not expected to have episodes or times, so their absence needs no word."""
    return any(not run.function for run in study.runs)


def _search(page: Page, study: Study) -> None:
    if not (search := study.search):
        return
    page.heading("Search")
    for line in search.result.lines(search.objective) if search.result else ["It has not ended."]:
        page.paragraph(line)
    states = collections.Counter(candidate.state for candidate in search.candidates)
    page.paragraph(
        f"Settings: {', '.join(f'{count:,} {state}' for state, count in states.items())}. The best of their scores is "
        "partly luck, here and in the ranking. Quote the one from fresh seeds.",
        "aside",
    )
    page.picture("search", "Each setting's score in the order of the search")


def _across_environments(page: Page, study: Study) -> None:
    if not (aggregate := study.aggregate):
        return
    page.heading(f"Across {len(aggregate.bounds):,} environments")
    page.paragraph(
        "Scores are normalized so that an environment's worse bound is 0 and its better one 1. Every environment "
        "weighs the same, and intervals come from resampling the seeds within each.",
        "aside",
    )
    page.table(AGGREGATE_HEADER, aggregate_rows(aggregate), "aggregate.csv")
    page.picture("aggregate", "Each setting's normalized score with its interval")
    page.picture("profiles", "The share of each setting's runs that score above a threshold")
    page.picture("improvement", "The probability that a run of one setting beats a run of another")
    if rows := [[a.label, b.label, *_with_interval(chance)] for (a, b), chance in aggregate.improvements.items()]:
        among = f", among the first {MOST_PAIRED} settings" if len(aggregate.iqms) > MOST_PAIRED else ""
        header = ["settings", "over", "probability", "95% interval"]
        page.table(header, rows, "improvement.csv", f"Probability of improvement{among}")
    rows = [
        [study.env_label(env), number(low), number(high), "given" if given else "of the finished runs"]
        for env, (low, high, given) in aggregate.bounds.items()
    ]
    page.table(["environment", "low", "high", "bounds"], rows, "normalization.csv", "Normalization")


def _ranking(page: Page, study: Study) -> None:
    page.heading("Ranking")
    method = "IQM is the mean of the middle half of the finished seeds. Its interval comes from resampling them"
    page.paragraph(f"{method}, and with fewer than ten or so it is too narrow.", "aside")
    envs = list(study.rankings)[:_MOST_RANKINGS]
    most = min(MOST_ROWS, _MOST_RANKED_ROWS // len(envs))
    for env in envs:
        page.heading(study.heading(env), 3)
        page.table(RANKING_HEADER, ranking_rows(study.rankings[env]), "ranking.csv", most=most)
    if len(envs) < len(study.rankings):
        page.paragraph(f"The first {len(envs)} of {len(study.rankings):,} environments. ranking.csv has all.", "aside")
    page.picture("ranking", "Each setting's score with its interval", "No finished run has a score.")


def _own_figures(page: Page, study: Study) -> None:
    if study.figures:
        page.heading("Chosen figures")
    for figure in study.figures:
        page.picture(figure.stem, f"{study.figure_label(figure.name)} against {figure.x}")
        page.paragraph(f"{figure.stem}: the IQM over seeds, with its 95% interval.", "aside")


def _curves(page: Page, study: Study) -> None:
    if _has_agents(study) or any(group.curve or group.evaluation for group in study.groups):
        page.heading("Learning curves")
        page.paragraph("The IQM over seeds, with its 95% interval, against the steps of all ranks.", "aside")
        page.picture("curves", "Training return against steps", "No run has logged an episode.")
        page.picture("evaluation", "Greedy return against steps", "No run has eval.every_steps.")


def _diagnostics(page: Page, study: Study) -> None:
    page.heading("Diagnostics" if _has_agents(study) else "Logged figures")
    page.picture("figures", "The log's other figures against steps", "No run has logged another figure.")


def _time(page: Page, study: Study) -> None:
    if not _has_agents(study):
        return
    page.heading("Where the time went")
    page.picture("time", "Each setting's time by activity", "No finished run has recorded its time.")
    if rows := [[study.env_label(g.env), g.label, *map(number, g.time.values())] for g in study.groups if g.time]:
        page.table(["environment", "settings", *ACTIVITIES], rows, "time.csv", "In seconds")
    rows = [
        [run.name, str(rank), *map(number, seconds)]
        for group in study.groups
        for run in group.runs_on_ranks
        for rank, seconds in enumerate(run.rank_times.seconds.tolist())
    ]
    if rows:
        page.heading("By rank", 3)
        page.picture("ranks", "Each rank's time by activity")
        page.table(["folder", "rank", *ACTIVITIES], rows, "ranks.csv", "Each run's ranks, in seconds")


def _failures(page: Page, study: Study) -> None:
    if rows := [[run.name, g.label, run.error] for g in study.groups for run in g.runs if run.state == "failed"]:
        page.heading("Failures")
        page.table(["folder", "settings", "error"], rows, "runs.csv")


def _details(page: Page, study: Study) -> None:
    page.heading("Details")
    metrics = dict.fromkeys(["eval_return", "train_return"] if _has_agents(study) else [])
    metrics |= dict.fromkeys(group.metric for group in study.groups if group.metric)
    rows = [
        [
            *(run.name, group.label, "" if run.seed is None else labels.show(run.seed), run.state, f"{run.steps:,}"),
            *(number(run.value(metric)) for metric in metrics),
        ]
        for group in study.groups
        for run in group.runs
    ]
    header = ["folder", "settings", "seed", "state", "steps", *map(study.figure_label, metrics)]
    page.table(header, rows, "runs.csv", "Runs", 2 * MOST_ROWS)
    shared = [
        [str(key), labels.show(value)]
        for key, value in study.groups[0].settings.items()
        if all(key in group.settings and group.settings[key] == value for group in study.groups)
    ]
    page.table(["key", "value"], shared, "A run's config.yaml", "Settings that all runs share", _MOST_SHARED_KEYS)
