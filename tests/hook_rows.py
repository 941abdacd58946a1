"""What must hold for every row of a hook table. Each engine's tests call these with their own."""

from contextlib import ExitStack
from inspect import Parameter, getattr_static, signature
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from kvguard.integrations.common.hook_table import UnhookableError
from kvguard.integrations.common.patcher import Patcher
from tests.later_release import _ABSENT, _set, one_more, rename, with_parameters
from tests.servers import eventually


class Changes(ExitStack):
    """Changes an engine in this process, and changes it back."""

    def set(self, owner, name, value):
        before = type(owner) if name == "__class__" else vars(owner).get(name, _ABSENT)
        remove = type.__delattr__ if isinstance(owner, type) else delattr
        self.callback(*((remove, owner, name) if before is _ABSENT else (_set, owner, name, before)))
        _set(owner, name, value)


def is_refused(table, row):
    """Says whether the check fails, and names the row. An optional one never fails it."""
    try:
        table.check([row.key])
    except UnhookableError as error:
        return row.key in str(error)
    return False


def a_renamed_target_is_refused(table, row):
    with Changes() as changes:
        rename(row, changes.set)
        assert is_refused(table, row) == row.required
    assert not is_refused(table, row)


def each_renamed_parameter_is_refused(table, row):
    given = signature(getattr(resolve_name(row.owner), row.name)).parameters
    for name in given.keys() & row.names:  # a function that only forwards has none of them
        renamed = with_parameters(row, lambda old: [_renamed(each, name) for each in old])  # noqa: B023
        with Changes() as changes:
            changes.set(resolve_name(row.owner), row.name, renamed)
            assert is_refused(table, row) == row.required, name


def a_new_parameter_is_passed_on_or_refused(table, row):
    """A wrapper goes on getting its values. A call of ours would lack the new one."""
    target, owner = with_parameters(row, one_more), resolve_name(row.owner)
    if not signature(target).parameters.keys() >= set(row.names):
        return  # it only forwards, so its parameters are another function's
    with Changes() as changes:
        changes.set(owner, row.name, target)
        if any((each.key, each.use) == (row.key, "calls") for each in table.rows):
            assert is_refused(table, row)
            return
        assert isinstance(getattr_static(owner, row.name), type(target))
        given = signature(target).parameters.values()
        arguments = tuple(each.name for each in given if each.kind is Parameter.POSITIONAL_OR_KEYWORD)
        options = {each.name: each.name for each in given if each.kind is Parameter.KEYWORD_ONLY}
        hooked = type("Class", (), {row.name: target}) if "self" in arguments else SimpleNamespace()
        if "self" not in arguments:
            setattr(hooked, row.name, target)
        Patcher(table, pytest.fail).wrap(hooked, row.key, lambda original, *values: (values, original()))
        assert getattr(hooked, row.name)(*arguments, **options) == (tuple(row.names), (arguments, options))


def says_what_it_is(server, collector, renamed):
    """A server in which these rows were renamed is plainly unguarded, unless all of them are optional."""
    required, log = [row for row in renamed if row.required], server.log.read_text()
    assert [row.key for row in required if f"{row.key} is missing" not in log] == [], log[-3000:]
    assert ("this server is not guarded" in log, "kvguard: policy" in log) == (bool(required), not required)
    eventually(lambda: collector.samples("kvguard_unguarded", worker=server.name))
    assert collector.total("kvguard_unguarded", worker=server.name) == bool(required)


def _renamed(parameter, name):
    return parameter.replace(name="renamed") if parameter.name == name else parameter
