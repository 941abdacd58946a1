import json

import pytest


@pytest.fixture
def report(command):
    """Runs a command, for its exit status and its JSON."""

    def run(*arguments):
        code, out, err = command(*arguments, "--json")
        assert code != 2, err
        return code, json.loads(out)

    return run
