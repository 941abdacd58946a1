"""`make docs`: writes the tables of the reference pages from the code."""

import re
from pathlib import Path

import typer
from pydantic import ByteSize

from kvguard.cli import app
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.sglang import hook_table as sglang
from kvguard.integrations.vllm import hook_table as vllm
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


def variables(meanings):
    def default(name):
        field = GuardSettings.model_fields.get(name.lower())
        return shown(
            False if name == "ATTACH" else field.default if field and not field.default_factory else ""
        )

    rows = [(f"`KVGUARD_{name}`", default(name), meaning) for name, meaning in meanings.items()]
    return table(("Variable", "Default", "Meaning"), rows)


def options(name):
    rows = [
        (
            f"`{each.opts[0] if each.opts[0].startswith('-') else each.metavar or each.name.upper()}`",
            shown(None if each.default is False else each.default),
            each.help or "",
        )
        for each in typer.main.get_command(app).commands[name].params
    ]
    return table(("Argument", "Default", "Meaning"), rows)


def wrapped(hooks):
    by_owner = {}
    for row in hooks.wrapped.values():
        notes = [f"from {row.since}"] if row.since else []
        notes += [f"up to {row.until}"] if row.until else []
        notes += [] if row.required else ["optional"]
        name = f"`{row.name}` ({', '.join(notes)})" if notes else f"`{row.name}`"
        by_owner.setdefault(row.key.partition(".")[0], []).append(name)
    return table(("Class or module", "Functions"), [(f"`{k}`", ", ".join(v)) for k, v in by_owner.items()])


def section(name):
    if name.startswith("KVGuard"):
        return advice.in_the_runbook(name)
    if meanings := {"a server": OF_A_SERVER, "every agent": OF_EVERY_AGENT, "a client": OF_A_CLIENT}.get(
        name
    ):
        return variables(meanings)
    if hooks := {"vLLM": vllm.TABLE, "SGLang": sglang.TABLE}.get(name):
        return wrapped(hooks)
    return options(name)


def regenerated(page):
    return GENERATED.sub(lambda match: f"{match[1]}\n{section(match[2])}\n{match[3]}", page)


PAGES = DOCS / "configuration.md", DOCS / "commands.md", DOCS / "hooks.md", DOCS / "runbook.md"
RULES = DOCS.parent / "deploy/prometheus/rules.yaml"

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(regenerated(path.read_text()))
    RULES.write_text(advice.with_descriptions(RULES.read_text()))
