import re

import pytest

from accel_opt.experiment import reference
from tests.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["optimizers", "compiler", "agents", "backprop"])
def test_the_code_runs(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.graphless
def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.graphless
def test_the_page_of_config_keys_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference.page() + "\n"
