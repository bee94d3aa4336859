"""The manual is true to the code. The tutorial's files need each other, and test_tutorial.py runs those."""

import re
import shlex

import pytest

from accel_opt.cli import main
from accel_opt.experiment import reference
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.sweep.plan import load_plan
from tests import surface
from tests.ranks import ROOT

TOP = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
PAGES = {page: page.read_text() for page in [*TOP, *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
ON_BOTH_LIBRARIES = ("README", "optimizers", "learner", "compiler", "agents", "backprop")

graphless = pytest.mark.graphless


def blocks(page, language):
    return [code for tag, code in BLOCK.findall(PAGES[page]) if tag == language and page.stem != "tutorial"]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^):]+)\)", BLOCK.sub("", PAGES[page])):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@graphless
def test_no_block_escapes_these_tests_by_its_language():
    assert {tag for text in PAGES.values() for tag, _ in BLOCK.findall(text)} == {"python", "sh", "text", "yaml"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in ON_BOTH_LIBRARIES else graphless)
        for page in PAGES
        if blocks(page, "python")
    ],
)
@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:aesara")
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A finished run under runs/ would keep the next test from training.
    exec("\n".join(blocks(page, "python")), {})


@graphless
def test_the_configs_and_sweeps_are_valid(tmp_path, monkeypatch):
    examples = [text for page in PAGES for text in blocks(page, "yaml")]
    assert examples
    (tmp_path / "my_script.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for text in examples:
        (tmp_path / "example.yaml").write_text(text)
        (load_plan if text.startswith(("base:", "function:")) else load_config)(tmp_path / "example.yaml")


@graphless
def test_the_commands_are_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [shlex.split(found[1], comments=True) for line in lines if (found := re.search("accel-opt (.*)", line))]
    assert commands
    for name, *words in commands:
        for run in re.findall(r"runs/\w+", " ".join(words)):
            (tmp_path / run).mkdir(parents=True, exist_ok=True)
        given = main.commands[name].make_context(name, words).params
        if "config" in given:
            load_config(given["config"], given["overrides"])
        if "sweep" in given:
            load_plan(given["sweep"])


@graphless
def test_links_lead_to_files_and_headings():
    found = [(page.name, *link) for page in PAGES for link in links(page)]
    assert any(anchor for _, _, anchor in found)
    assert [(name, file) for name, file, _ in found if not file.exists()] == []
    assert [(name, file, anchor) for name, file, anchor in found if anchor and anchor not in anchors(file)] == []


@graphless
def test_the_paths_that_are_named_exist():
    pattern = r"(?<![\w/])(?:accel_opt|benchmarks|docs|examples|scripts|tests)/[\w./-]*\w"
    paths = set(re.findall(pattern, "".join(PAGES.values())))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@graphless
def test_the_readmes_table_has_every_page():
    rows = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert sorted(ROOT / row for row in rows) == sorted(PAGES.keys() - set(TOP))


@graphless
def test_every_public_name_is_described():
    manual = "".join(text for page, text in PAGES.items() if page.stem not in ("api", "CHANGELOG"))
    words = set(re.findall(r"\w+", manual))
    assert [name for names in surface.MODULES.values() for name in names if name not in words] == []


@graphless
def test_the_architecture_names_code_that_there_is():
    named = re.findall(r"`([\w/]+(?:/|\.py))(?::([\w.]+))?`", PAGES[ROOT / "docs/architecture.md"])
    assert len(named) > 20
    for path, name in named:
        file = ROOT / "accel_opt" / path
        assert file.exists(), path
        for part in filter(None, name.split(".")):
            assert re.search(rf"(def|class) {part}\b", file.read_text()), f"{path}:{name}"


@graphless
def test_the_page_of_config_keys_is_current():
    assert PAGES[ROOT / "docs/config.md"] == reference.page() + "\n"
