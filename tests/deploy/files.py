import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
PROMETHEUS, CHART = ROOT / "deploy/prometheus", ROOT / "deploy/helm/kvguard"
RULES = yaml.safe_load((PROMETHEUS / "rules.yaml").read_text())
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"] if "alert" in rule}
DASHBOARDS = {
    name: json.loads((ROOT / f"dashboards/{name}.json").read_text()) for name in ("fleet", "worker")
}
PANELS = [panel for each in DASHBOARDS.values() for panel in each["panels"] if panel["type"] != "row"]


def run(*command, text=None, **options):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
