import re
from pathlib import Path

import pytest

from kvguard.check_types import POSSIBLE_FINDINGS, POSSIBLE_REASONS, SIDECAR_REASONS, CheckType
from kvguard.collector import state
from kvguard.layout import KINDS
from kvguard.layout.formats import FORMATS

ROOT = Path(__file__).parent.parent


def test_the_readmes_example_gives_its_verdict():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["verdict"].action == "recompute"


@pytest.mark.parametrize("page", ["audit", "engine", "test-kit"])
def test_a_pages_examples_hold(page):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL))
    assert code.count("\nassert") >= 3
    exec(code, {})


def test_every_reason_kind_and_blame_is_explained():
    page = (ROOT / "docs/agents.md").read_text() + (ROOT / "docs/faults.md").read_text()
    for check in CheckType:
        for word in (
            check,
            *POSSIBLE_REASONS[check],
            *(word for finding in POSSIBLE_FINDINGS[check] for word in finding),
        ):
            assert f"`{word}`" in page


def test_every_reason_of_a_sidecar_and_of_a_refusal_is_explained():
    for page, reasons in (("sidecar", SIDECAR_REASONS), ("collector", state.REASONS)):
        assert [each for each in reasons if f"`{each}`" not in (ROOT / f"docs/{page}.md").read_text()] == []


def test_every_format_is_listed():
    page = (ROOT / "docs/cache-formats.md").read_text()
    assert [name for name in (*KINDS, *FORMATS) if f"`{name}`" not in page] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [each.lower().replace(" ", "-") for each in headings], (page.name, anchor)
