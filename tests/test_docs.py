import os
import re

import pytest

from kvguard.check_types import POSSIBLE_FINDINGS, CheckType, Reason
from kvguard.collector import state
from kvguard.integrations.common.controls import Controls, parse_controls
from kvguard.layout import KINDS
from kvguard.layout.formats import FORMATS
from tests.examples import ROOT, examples, examples_by_heading, run_dump_examples, run_in_a_shell
from tools.reference import PAGES, regenerated

MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 22_000


def test_every_example_is_taken_by_a_test():
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    pages = [str(page.relative_to(ROOT)) for page in MANUAL]
    calls = [f'examples("{page}", "{heading}")' for page in pages for heading in examples_by_heading(page)]
    assert len(calls) > 10
    assert [call for call in calls if call not in tests] == []


def test_the_examples_of_the_api_hold():
    programs = [
        *examples("docs/api.md", "Check a transfer"),
        *examples("docs/api.md", "Cache formats"),
        *examples("docs/api.md", "Inside the forward pass"),
        *examples("docs/api.md", "Test a kernel"),
    ]
    assert all("\nassert" in each for each in programs)
    exec("".join(programs), {})


def test_the_examples_of_dumps_print_what_the_page_shows(command, monkeypatch, tmp_path):
    consoles = [*examples("docs/dumps.md", "Find the NaN"), *examples("docs/dumps.md", "Compare two dumps")]
    run_dump_examples(examples("docs/dumps.md", "Dumps"), consoles, command, monkeypatch, tmp_path)


def test_the_doctor_passes_in_the_first_steps(tmp_path):
    (script,) = examples("docs/turn-it-on.md", "Turn it on")
    output = run_in_a_shell(f"set -e\n{script}echo passed", tmp_path, os.environ)
    assert output.endswith("passed\n"), output
    assert re.search(r"collector +ok", output)


def test_the_example_of_a_control_file_is_taken():
    (text,) = examples("docs/turn-it-on.md", "Change it while it runs")
    assert parse_controls(text, Controls()).policy == "fail"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    assert regenerated(page.read_text()) == page.read_text(), "run `make docs`"


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ("checks", list(CheckType)),
        ("reference checks", [kind for own in POSSIBLE_FINDINGS.values() for kind, _ in own]),
        ("runbook", [blame for own in POSSIBLE_FINDINGS.values() for _, blame in own]),
        ("reference", [*Reason, *state.REASONS]),
        ("api", [*KINDS, *FORMATS]),
    ],
    ids=["checks", "kinds", "blames", "reasons", "formats"],
)
def test_every_name_is_in_a_table(pages, names):
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages.split())
    rows = "".join(line for line in text.splitlines() if line.startswith("|"))
    assert [name for name in names if f"`{name}`" not in rows] == []


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("kvguard/**/*.py"), *ROOT.glob("csrc/*.h"), *ROOT.glob("deploy/**/*.yaml")]
    pages = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert [page for page in pages if not (ROOT / page).exists()] == []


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
