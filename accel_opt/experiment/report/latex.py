"""The table of scores as LaTeX, which needs no package."""

import math
import unicodedata
from collections.abc import Sequence

from accel_opt.experiment.report.study import Estimate, Study
from accel_opt.experiment.sweep import labels

_MOST_SETTINGS = 40
_SYMBOLS = {letter: "\\" + letter for letter in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # The default font encoding has it only in this typeface.
    # After \\ or a rule, these would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "…": r"\ldots{}",
    "°": r"\textdegree{}",
}
_LATIN = {"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L"}
_SYMBOLS |= {letter: rf"\{name}{{}}" for letter, name in _LATIN.items()}
_MATH = {"±": "pm", "×": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "→": "to"}
_MATH |= {"∞": "infty", "µ": "mu"}
_MATH |= {letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεζηθικμνξπρστυφχψω"}
_MATH |= {letter: unicodedata.name(letter).split()[-1].title() for letter in "ΓΔΘΞΠΣΦΨΩ"}
_MATH |= {"λ": "lambda", "Λ": "Lambda"}  # Unicode spells them without the b.
_SYMBOLS |= {letter: rf"\ensuremath{{\{name}}}" for letter, name in _MATH.items()}
# LaTeX's command for each combining mark.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# booktabs' rules are used if it is loaded. pdfLaTeX stops at a letter that it does not know, so it gets the number.
_OPENING = r"""% Written by accel-opt report. \input it in a table environment.
\begingroup
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}%
\providecommand{\reportchar}[2]{\ifdefined\Umathcode#2\else{[U+#1]}\fi}%"""


def _letter(letter: str) -> str:
    if letter in _SYMBOLS or letter.isascii():
        return _SYMBOLS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}"
    return rf"\reportchar{{{ord(letter):04X}}}{{{letter}}}"


def escape(text: str) -> str:
    """LaTeX that prints the text as it is, on one line."""
    letters = unicodedata.normalize("NFC", labels.printable(text))
    # Fonts make a dash of -- and a quotation mark of ,, unless something stands between.
    return "".join(
        "{}" + letter if letter in "-," and letter == before else _letter(letter)
        for before, letter in zip(" " + letters, letters, strict=False)
    )


def _numbers(estimate: Estimate) -> list[str]:
    """The IQM and any interval with the same decimals, which give the largest three digits or more."""
    values = [value for value in estimate[:3] if not math.isnan(value)]
    largest = max(map(abs, values))
    if largest and not 1e-4 <= largest < 1e9:
        parts = [f"{value:.2e}".partition("e") for value in values]
        return [rf"{digits}{{\times}}10^{{{int(power)}}}" for digits, _, power in parts]
    decimals = max(0 if largest >= 1000 else 1, 2 - math.floor(math.log10(largest or 1)))
    return [f"{value:.{decimals}f}" for value in values]


def _cell(estimate: Estimate | None, best: bool) -> str:
    if not estimate:
        return "--"
    centre, *ends = _numbers(estimate)
    interval = f"$[{', '.join(ends)}]$ " if ends else ""
    return (rf"{{\boldmath${centre}$}}" if best else f"${centre}$") + rf" {{\scriptsize {interval}({estimate.seeds})}}"


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _remarks(study: Study) -> list[str]:
    scores = dict.fromkeys(filter(None, map(study.score_label, study.rankings)))
    remarks = [f"IQM [95% interval] (runs) of: {'; '.join(scores)}." if scores else "The runs have no score."]
    if study.aggregate:
        remarks.append(f"Aggregate: of normalized scores in {len(study.aggregate.bounds)} environments.")
    if len(study.settings) > _MOST_SETTINGS:
        remarks.append(f"The first {_MOST_SETTINGS} of {len(study.settings):,} settings. table.csv has all.")
    return remarks


def table(study: Study) -> bytes:
    """Settings against environments, with the longer of the two going down. Each environment's best is bold."""
    titles, rows = study.table
    choices = [min if study.options.goal == "min" else max] * len(study.rankings) + [max]
    bests = [
        choose((cell.iqm for cell in column if cell), default=None)
        for choose, column in zip(choices, zip(*rows.values(), strict=True), strict=False)
    ]
    grid = [["Setting", *map(escape, titles)]]
    for setting, row in list(rows.items())[:_MOST_SETTINGS]:
        marked = [
            len(rows) > 1 and cell is not None and cell.iqm == best for cell, best in zip(row, bests, strict=True)
        ]
        grid.append([escape(setting.label), *map(_cell, row, marked)])
    if len(titles) > len(grid) - 1:
        grid[0][0] = "Environment"
        grid = [list(column) for column in zip(*grid, strict=True)]
    count = len(grid[0])
    lines = [_OPENING, rf"\begin{{tabular}}{{l{'r' * (count - 1)}}}", r"\toprule", _line(grid[0]), r"\midrule"]
    lines += [*map(_line, grid[1:]), r"\bottomrule"]
    lines += [_line([rf"\multicolumn{{{count}}}{{l}}{{\scriptsize {escape(text)}}}"]) for text in _remarks(study)]
    return "\n".join([*lines, r"\end{tabular}%", r"\endgroup", ""]).encode()
