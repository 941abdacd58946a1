import re
from pathlib import Path

import pytest

from kvguard.check_types import POSSIBLE_FINDINGS, POSSIBLE_REASONS, SIDECAR_REASONS, CheckType
from kvguard.collector import state
from kvguard.layout import KINDS
from kvguard.layout.formats import FORMATS
from tests.examples import fenced_blocks, run_dump_examples
from tools.reference import PAGES, regenerated

ROOT = Path(__file__).parent.parent


def blocks_of(page, *languages):
    return [text for language, text in fenced_blocks(ROOT / page) if language in languages]


def test_the_example_of_another_engine_gives_its_verdict():
    exec(*blocks_of("docs/add-an-engine.md", "python"), names := {})
    assert names["verdict"].action == "recompute"


def test_the_examples_of_dumps_print_what_the_page_shows(command, monkeypatch, tmp_path):
    page = "docs/debug-a-dump.md"
    run_dump_examples(
        blocks_of(page, "python"), blocks_of(page, "console", "sh"), command, monkeypatch, tmp_path
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    assert regenerated(page.read_text()) == page.read_text(), "run `make docs`"


@pytest.mark.parametrize("page", ["audit", "engine", "test-kit"])
def test_a_pages_examples_hold(page):
    code = "".join(blocks_of(f"docs/{page}.md", "python"))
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
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                page.name,
                anchor,
            )
