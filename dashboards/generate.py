"""Writes the Grafana dashboards beside this file: `make dashboards`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from kvguard.events import metrics as m
from kvguard.events.metrics import Metric

SOURCE = DataSourceRef("prometheus", "${datasource}")
VARIABLES = {"model": "model_name", "role": "role", "worker": "worker"}
RANK = "worker, dp_rank, pp_rank, tp_rank"
REAL, VERIFY = 'check!="drill"', 'check="verify"'
NO_PROBE = 'role!="probe"'

SHARE_COLORS = (None, "red"), (0.9, "yellow"), (0.99, "green")


def series(metric: Metric, *matchers: str, suffix: str = "") -> str:
    chosen = (f'{label}=~"${variable}"' for variable, label in VARIABLES.items())
    return f"{metric.name}{suffix}{{{', '.join([*chosen, *matchers])}}}"


def rate(metric: Metric, by: str, *matchers: str, suffix: str = "") -> str:
    return f"sum by ({by}) (rate({series(metric, *matchers, suffix=suffix)}[$__rate_interval]))"


def increase_in_range(metric: Metric, by: str, *matchers: str) -> str:
    """Queries the rise over the dashboard's range. increase() would miss a new series' first value."""
    own = series(metric, *matchers)
    whole = f"max by ({', '.join([*VARIABLES.values(), 'tp_rank', 'pp_rank', 'dp_rank', *metric.labels])})"
    now = f"{whole} (max_over_time({own}[$__range]))"
    before = f"{whole} (max_over_time({own}[10m] offset $__range))"
    return f"sum by ({by}) ({now} - ({before} or 0 * {now}))"


def verified(by: str) -> str:
    return f"""{rate(m.CHECKS, by, VERIFY, 'status!="unverified"')} / {rate(m.CHECKS, by, VERIFY)}"""


def panel(kind: Any, title: str, about: Metric | str, unit: str, query: Any, width: int, height: int) -> Any:
    own = kind.Panel().title(title).description(about if isinstance(about, str) else about.help)
    return own.datasource(SOURCE).unit(unit).span(width).height(height).with_target(query.ref_id("A"))


def stat_panel(
    title: str, about: Metric | str, unit: str, expression: str, *colours: tuple[float | None, str]
) -> Any:
    steps = [models.Threshold(*step) for step in colours or ((None, "green"), (1, "red"))]
    own = panel(stat, title, about, unit, prometheus.Dataquery().expr(expression).instant(), 6, 4)
    own.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return own.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))


def graph_panel(title: str, about: Metric | str, unit: str, expression: str, legend: str) -> Any:
    names = " ".join(f"{{{{{label}}}}}" for label in legend.split(", "))
    query = prometheus.Dataquery().expr(expression).legend_format(names).range()
    own = panel(timeseries, title, about, unit, query, 12, 8).min(0)
    return own.legend(common.VizLegendOptions().show_legend(True))


def rate_panel(title: str, metric: Metric, by: str, *matchers: str, unit: str = "ops") -> Any:
    return graph_panel(title, metric, unit, rate(metric, by, *matchers), by)


def table_panel(title: str, about: Metric | str, expression: str, step: str = "", **options: Any) -> Any:
    query = prometheus.Dataquery().expr(expression).instant().format(PromQueryFormat.TABLE)
    own = panel(table, title, about, "short", query, 12, 8).no_value("none")
    defaults = {"excludeByName": {"Time": True}, "renameByName": {"Value": "count"}}
    return own.with_transformation(
        models.DataTransformerConfig(step or "organize", options=options or defaults)
    )


def findings(title: str, by: str, *matchers: str) -> Any:
    return table_panel(title, m.FINDINGS, f"{increase_in_range(m.FINDINGS, by, *matchers)} > 0")


def latency(title: str, quantile: float) -> Any:
    buckets = rate(m.DURATION, "check, le", REAL, suffix="_bucket")
    return graph_panel(title, m.DURATION, "s", f"histogram_quantile({quantile}, {buckets})", "check")


def headline() -> list[Any]:
    about = "The share of transfers that were checked in full, whether they were ok or corrupt."
    return [
        stat_panel("Findings", m.FINDINGS, "short", increase_in_range(m.FINDINGS, "", REAL)),
        stat_panel("Transfers verified", about, "percentunit", verified(""), *SHARE_COLORS),
        stat_panel(
            "Agents up",
            m.AGENT_UP,
            "short",
            f"sum({series(m.AGENT_UP, NO_PROBE)})",
            (None, "red"),
            (1, "green"),
        ),
        stat_panel(
            "Agents not reporting",
            "Silent for 10 seconds to an hour, with no goodbye. Scaled-down workers can be among them.",
            "short",
            f"sum(1 - {series(m.AGENT_UP, NO_PROBE)})",
            (None, "green"),
            (1, "yellow"),
        ),
    ]


def served() -> list[Any]:
    about = "The share of the prompt tokens served whose KV was checked and intact."
    intact, every = (increase_in_range(m.PROMPT_TOKENS, "", *matchers) for matchers in (['status="ok"'], []))
    return [
        stat_panel(
            "Prompt tokens checked", about, "percentunit", f"{intact} / {every}", *SHARE_COLORS
        ).height(5),
        rate_panel("Prompt tokens by source", m.PROMPT_TOKENS, "source, status", unit="cps")
        .span(18)
        .height(5),
    ]


def suspects() -> Any:
    named = (
        f'max by (model_name, kind, name) (max_over_time({m.SUSPECT.name}{{model_name=~"$model"}}[$__range]))'
    )
    own = {"excludeByName": {"Time": True}, "renameByName": {"Value": "requests hit"}}
    return table_panel("Suspects", m.SUSPECT, f"sort_desc({named})", "organize", **own).span(24).height(5)


def rollout() -> list[Any]:
    policy = f"max by (worker, policy) ({series(m.POLICY)} == 1)"
    return [
        table_panel(
            "Versions", m.AGENT_INFO, f"count by (worker, release, version, node) ({series(m.AGENT_INFO)})"
        ),
        table_panel("Policies", m.POLICY, policy),
    ]


def audits() -> list[Any]:
    buckets = rate(m.AUDIT_DIFFERENCE, "peer, le", suffix="_bucket")
    return [
        graph_panel(
            "Audited difference by peer: the 90th percentile",
            m.AUDIT_DIFFERENCE,
            "percentunit",
            f"topk(10, histogram_quantile(0.9, {buckets}))",
            "peer",
        ),
        table_panel(
            "Workers that disagree with all others",
            m.AUDIT_OUTLIER,
            f"max by (worker, role) (max_over_time({series(m.AUDIT_OUTLIER)}[$__range]))",
        ),
    ]


def fleet() -> dict[str, Sequence[Any]]:
    hooks = f"topk(10, {rate(m.HOOK_SECONDS, RANK + ', side')})"
    policies = f"{series(m.POLICY)} * ignoring (policy) group_left {series(m.ENABLED)}"
    return {
        "How much of what was served was checked?": served(),
        "Who is the suspect?": [suspects()],
        "Is anything wrong?": headline(),
        "Whose fault?": [
            rate_panel("Findings by blame", m.FINDINGS, "blame", REAL),
            findings("Findings by worker", "worker, kind, blame", REAL),
            table_panel(
                "Sender by receiver",
                "Bad transfers, with a row for each sender and a column for each receiver.",
                f"{increase_in_range(m.LINK_FINDINGS, 'sender, worker')} > 0",
                "groupingToMatrix",
                rowField="sender",
                columnField="worker",
                valueField="Value",
            ).span(24),
        ],
        "Does every worker compute the same?": audits(),
        "How much is verified?": [
            graph_panel("Verified share", m.CHECKS, "percentunit", verified("model_name"), "model_name"),
            rate_panel("Unverified transfers", m.UNVERIFIED, "reason", VERIFY),
            rate_panel("Loads and prefix hits", m.CHECKS, "check, status", 'check=~"store_load|kept_digest"'),
            graph_panel(
                "Servers with checks on, by policy",
                m.POLICY,
                "short",
                f"sum by (policy) ({policies})",
                "policy",
            ),
        ],
        "What runs where?": rollout(),
        "What does it cost?": [
            rate_panel("Bytes scanned", m.SCANNED_BYTES, "check", REAL, unit="Bps"),
            graph_panel("Time in hooks: the top ten", m.HOOK_SECONDS, "percentunit", hooks, f"{RANK}, side"),
        ],
        "kvguard itself": [
            rate_panel("Events dropped", m.DROPPED_EVENTS, "model_name"),
            graph_panel(
                "Messages refused",
                m.REFUSED,
                "ops",
                f"sum by (reason) (rate({m.REFUSED.name}[$__rate_interval]))",
                "reason",
            ),
        ],
    }


def worker() -> dict[str, Sequence[Any]]:
    pool, engine = 'check=~"recycle|pool|kept_digest"', 'check=~"forward|logits"'
    return {
        "How much of what it served was checked?": served(),
        "Is anything wrong?": headline(),
        "What it runs": rollout(),
        "Checks": [
            rate_panel("Checks", m.CHECKS, "check, status", REAL),
            graph_panel("Unverified", m.UNVERIFIED, "ops", rate(m.UNVERIFIED, "reason"), "reason"),
        ],
        "Findings": [
            findings("By kind", "check, kind, blame, dp_rank, pp_rank, tp_rank", REAL),
            table_panel(
                "By first bad layer", m.LAYER_FINDINGS, f"{increase_in_range(m.LAYER_FINDINGS, 'layer')} > 0"
            ),
        ],
        "The pool": [
            rate_panel("Checks of the pool", m.CHECKS, "check, status", pool),
            findings("Dirt", "kind", pool),
        ],
        "The engine": [
            rate_panel("Steps checked", m.CHECKS, "check, status", engine),
            findings("Flagged requests", "check, kind", engine),
            rate_panel("Flagged padding", m.PADDING_FLAGS, "worker"),
            rate_panel("Failures in hooks", m.HOOK_ERRORS, "side"),
        ],
        "Latency and cost": [
            latency("A check's median", 0.5),
            latency("A check's 99th percentile", 0.99),
            rate_panel("Bytes scanned", m.SCANNED_BYTES, "check", REAL, unit="Bps"),
            rate_panel("Bytes only digested", m.UNSCANNED_BYTES, "check", REAL, unit="Bps"),
            rate_panel("Bytes received, by coverage", m.TRANSFERRED_BYTES, "coverage", unit="Bps"),
        ],
    }


def render(name: str, rows: dict[str, Sequence[Any]]) -> str:
    own = dashboard.Dashboard(f"kvguard: {name}").uid(f"kvguard-{name}").tags(["kvguard"])
    own.description(f"The integrity of KV caches, by {name}. Counts are of the chosen time range.")
    own.refresh("30s").time("now-1h", "now").tooltip(models.DashboardCursorSync.CROSSHAIR)
    link = dashboard.DashboardLink("kvguard").type(models.DashboardLinkType.DASHBOARDS).tags(["kvguard"])
    own.link(link.include_vars(True).keep_time(True))
    own.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    before: list[str] = []
    for variable, label in VARIABLES.items():
        query = f"label_values({m.DROPPED_EVENTS.name}{{{', '.join(before)}}}, {label})"
        choice = dashboard.QueryVariable(variable).label(variable.title()).datasource(SOURCE).query(query)
        choice.multi(True).include_all(True).all_value(".*").sort(models.VariableSort.ALPHABETICAL_ASC)
        choice.current(models.VariableOption(text="All", value="$__all"))
        own.with_variable(choice.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED))
        before.append(f'{label}=~"${variable}"')
    for title, panels in rows.items():
        own.with_row(dashboard.Row(title))
        for each in panels:
            own.with_panel(each)
    built = own.build()
    for place, each in enumerate(built.panels or (), 1):
        each.id_val = place
    return str(JSONEncoder(sort_keys=True, indent=1).encode(built)) + "\n"


def files() -> dict[Path, str]:
    own = {"fleet": fleet(), "worker": worker()}
    return {Path(__file__).with_name(f"{name}.json"): render(name, rows) for name, rows in own.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
