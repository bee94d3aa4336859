"""The course of a search."""

import numpy as np
from matplotlib.artist import Artist

from accel_opt.experiment.report.sheet import GREY, Sheet
from accel_opt.experiment.report.study import Study


def history(study: Study, sheet: Sheet) -> None:
    """Each setting's score in the order of asking. A pruned one stands at the last that it had."""
    assert study.search
    search, axes, entries = study.search, sheet.axes(), list[tuple[Artist, str]]()
    done, pruned = search.having("done"), [each for each in search.having("pruned") if each.progress]
    if pruned:
        lasts = [each.progress[max(each.progress)] for each in pruned]
        entries.append((axes.plot([each.number for each in pruned], lasts, "x", color=GREY, ms=4)[0], "pruned"))
    numbers, scores = [each.number for each in done], np.array([each.score for each in done], float)
    entries.append((axes.plot(numbers, scores, "o", color="black", ms=3)[0], "run to the end"))
    best = (np.maximum if search.goal == "max" else np.minimum).accumulate(scores)
    so_far = axes.step([*numbers, len(search.candidates) - 1], [*best, best[-1]], where="post", color="black", lw=0.7)
    entries.append((so_far[0], "best so far"))
    result = search.result
    fresh = [("best", result.score, "#0072b2"), ("base", result.baseline, "#e69f00")] if result else []
    for name, score, colour in fresh:
        if score and score.iqm is not None:
            entries.append((axes.axhline(score.iqm, color=colour, lw=1.2), f"{name}, on fresh seeds"))
            if score.low is not None and score.high is not None:
                axes.axhspan(score.low, score.high, color=colour, alpha=0.15, lw=0)
    sheet.grid([(axes, "", study.figure_label(search.objective))], "setting", 1, 2.2)
    sheet.legend(entries)
