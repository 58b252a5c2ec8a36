"""The links between the pages lead somewhere, and their first examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_each_link_and_anchor_resolves():
    found = [(page.name, *link) for page in PAGES for link in links(page)]
    broken = [
        f"{name}: {target.name}#{anchor}"
        for name, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert found and not broken, "\n".join(broken)


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert not {page.resolve() for page in ROOT.glob("docs/**/*.md")} - listed


#: The targets' guide opens with an outline of examples/numpy_target.py, which has its own tests.
OPENINGS = {
    page.stem: found[1]
    for page in sorted(ROOT.glob("docs/*.md"))
    if page.stem != "targets-guide"
    if (found := re.search(r"```python\n(.*?)```", page.read_text().split("\n## ")[0], re.DOTALL))
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no VNNI")
@pytest.mark.parametrize("example", OPENINGS.values(), ids=OPENINGS)
def test_the_example_that_a_page_opens_with_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example, {"__name__": "__main__"})
