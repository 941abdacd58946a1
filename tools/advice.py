"""Writes the collector's advice as the runbook's text, and as the alerts' descriptions."""

import json
import re

from kvguard.collector.advice import STEPS

_LABELS = {"kind", "blame", "reason"}  # the facts that an alert has
_DESCRIPTION = re.compile(r"(?: *description: .*\n)?( *)(runbook_url: docs/runbook.md#(\w+))")


def case(step):
    if "zeroed" in step.facts:
        return "If they were zeroed"
    ((name, words),) = step.facts.items()
    if name == "differs":
        return "If the prompt, adapter or salt differs"
    return f"{name.title()} " + " or ".join(f"`{word}`" for word in words)


def in_the_runbook(alert):
    if len(steps := STEPS[alert]) == 1:
        return f"**Do:** {steps[0].text}\n"
    return "**Do:**\n\n" + "".join(
        f"- {case(step) if step.facts else 'Otherwise'}: {step.text}\n" for step in steps
    )


def description(steps):
    """Returns a template, with which Prometheus chooses among the steps as far as an alert's labels allow."""
    step, *rest = steps
    if not step.facts:
        return step.text
    if step.facts.keys() <= _LABELS:
        ((name, words),) = step.facts.items()
        condition = f"eq $labels.{name} " + " ".join(map(json.dumps, words))
        return "{{ if " + condition + " }}" + step.text + "{{ else }}" + description(rest) + "{{ end }}"
    return f"{case(step)}: {step.text} {'' if rest[0].facts else 'Otherwise: '}{description(rest)}"


def with_descriptions(rules):
    by_anchor = {alert.lower(): steps for alert, steps in STEPS.items()}

    def described(match):
        return f"{match[1]}description: {json.dumps(description(by_anchor[match[3]]))}\n{match[1]}{match[2]}"

    return _DESCRIPTION.sub(described, rules)
