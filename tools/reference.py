"""`make docs`: writes the tables of the reference and the alerts' advice from the code."""

import re
from pathlib import Path

from pydantic import ByteSize

from kvguard.events.metrics import METRICS
from kvguard.integrations.common.settings import GuardSettings
from kvguard.variables import OF_A_CLIENT, OF_A_SERVER, OF_EVERY_AGENT
from tools import advice

DOCS = Path(__file__).parent.parent / "docs"
GENERATED = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(titles, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def shown(default):
    default = getattr(default, "value", default)
    if isinstance(default, ByteSize):
        return f"`{default.human_readable().replace('.0', '').removesuffix('B')}`"
    return (
        "" if default in ("", None) else f"`{str(default).lower() if isinstance(default, bool) else default}`"
    )


def variables():
    def default(name):
        field = GuardSettings.model_fields.get(name.lower())
        return shown(
            False if name == "ATTACH" else field.default if field and not field.default_factory else ""
        )

    meanings = OF_A_SERVER | OF_EVERY_AGENT | OF_A_CLIENT
    rows = [(f"`KVGUARD_{name}`", default(name), meaning) for name, meaning in meanings.items()]
    return table(("Variable", "Default", "Meaning"), rows)


def metrics():
    rows = [(f"`{each.name}`", ", ".join(f"`{name}`" for name in each.labels), each.help) for each in METRICS]
    return table(("Metric", "Labels", "Meaning"), rows)


def section(name):
    if name.startswith("KVGuard"):
        return advice.in_the_runbook(name)
    return {"variables": variables, "metrics": metrics}[name]()


def regenerated(page):
    return GENERATED.sub(lambda match: f"{match[1]}\n{section(match[2])}\n{match[3]}", page)


PAGES = DOCS / "reference.md", DOCS / "runbook.md"
RULES = DOCS.parent / "deploy/prometheus/rules.yaml"

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(regenerated(path.read_text()))
    RULES.write_text(advice.with_descriptions(RULES.read_text()))
