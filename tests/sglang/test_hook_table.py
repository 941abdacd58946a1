"""What happens on a release of SGLang that differs from the hook table."""

import pytest

from kvguard.integrations.sglang.hook_table import TABLE
from tests import hook_rows
from tests.later_release import name_of
from tests.sglang.servers import Plan, new_prompt, tokens_of

FUNCTIONS = [row for row in TABLE.rows if row.use != "reads"]


def test_this_release_matches_every_row():
    TABLE.check()
    assert TABLE.is_tested


@pytest.mark.parametrize("row", TABLE.rows, ids=name_of)
def test_a_renamed_target_is_refused(row):
    hook_rows.a_renamed_target_is_refused(TABLE, row)


@pytest.mark.parametrize("row", FUNCTIONS, ids=name_of)
def test_changed_parameters_are_passed_on_or_refused(row):
    hook_rows.each_renamed_parameter_is_refused(TABLE, row)
    hook_rows.a_new_parameter_is_passed_on_or_refused(TABLE, row)


@pytest.mark.every_row
@pytest.mark.parametrize("row", TABLE.rows, ids=name_of)
def test_a_server_serves_without_each_row(start_fleet, row):
    with start_fleet(server=Plan(variables=(("RENAMED", name_of(row)),))) as fleet:
        assert len(tokens_of(fleet.server.generate(new_prompt()))) == 8
        hook_rows.says_what_it_is(fleet.server, fleet.collector, [row])
