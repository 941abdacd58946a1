"""What happens on a release of vLLM that differs from the hook table, and in a server that did not ask."""

import subprocess
import sys

import pytest

from kvguard.integrations.common.hook_table import problem
from kvguard.integrations.vllm.hook_table import TABLE
from tests import hook_rows
from tests.later_release import name_of
from tests.vllm.servers import Plan, attached, environment, story, tokens_of

ROWS = [row for row in TABLE.rows if TABLE.applies(row)]
FUNCTIONS = [row for row in ROWS if row.use != "reads"]


@pytest.fixture(scope="module", autouse=True)
def _modules_as_a_worker_loads_them():
    import vllm.v1.worker.cpu_worker  # noqa: F401


def test_this_release_matches_every_row():
    assert [problem(row) for row in ROWS if problem(row)] == []
    assert TABLE.is_tested


@pytest.mark.parametrize("row", ROWS, ids=name_of)
def test_a_renamed_target_is_refused(row):
    hook_rows.a_renamed_target_is_refused(TABLE, row)


@pytest.mark.parametrize("row", FUNCTIONS, ids=name_of)
def test_changed_parameters_are_passed_on_or_refused(row):
    hook_rows.each_renamed_parameter_is_refused(TABLE, row)
    hook_rows.a_new_parameter_is_passed_on_or_refused(TABLE, row)


@pytest.mark.every_row
@pytest.mark.parametrize("row", ROWS, ids=name_of)
def test_a_server_serves_without_each_row(start_fleet, row):
    with start_fleet(server=Plan(None, variables=attached(RENAMED=name_of(row)))) as fleet:
        assert len(tokens_of(fleet.server.complete(story(1), "request"))) == 8
        hook_rows.says_what_it_is(fleet.server, fleet.collector, [row])


def test_nothing_is_patched_or_even_imported_without_the_variable(version):
    program = (
        "import sys; from kvguard.integrations.vllm.plugin import register; register(); "
        "print(*sorted({name.split('.')[0] for name in sys.modules} & {'vllm', 'torch'}))"
    )
    variables = environment(version) | {"KVGUARD_POLICY": "recompte"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "\n", "")
