import re
from pathlib import Path

from kvguard.agents.receiver import VERIFY
from kvguard.agents.sender import SEAL

ROOT = Path(__file__).parent.parent


def test_the_readmes_example_gives_its_verdict():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["verdict"].action == "recompute"


def test_every_reason_kind_and_blame_is_explained():
    page = (ROOT / "docs/agents.md").read_text()
    for check in (SEAL, VERIFY):
        for word in (*check.reasons, *(word for finding in check.findings for word in finding)):
            assert f"`{word}`" in page
