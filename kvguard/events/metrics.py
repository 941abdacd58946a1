"""This is the one table of metrics. Agents count by it, the collector exposes it, and the docs list it."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

# On the wire, a histogram's series have one more label: a bucket's own count, not cumulative, or the sum.
SUM = "sum"
# An audit's peer is a worker's name, or one of these.
SELF, UNKNOWN_PEER = "(self)", "(unknown)"


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    type: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]  # besides the agent's identity
    help: str
    is_state: bool = False  # it describes a running process, and ends with that
    bounds: tuple[float, ...] = ()  # of a histogram's buckets

    @property
    def buckets(self) -> tuple[str, ...]:
        return *map(str, self.bounds), "+Inf"

    def bucket_of(self, value: float) -> str:
        place = bisect_left(self.bounds, value)
        return str(self.bounds[place]) if place < len(self.bounds) else "+Inf"


CHECKS = Metric("kvguard_checks_total", "counter", ("check", "status"), "Checks, by outcome.")
UNVERIFIED = Metric(
    "kvguard_unverified_total", "counter", ("check", "reason"), "Checks that ended as unverified, by reason."
)
FINDINGS = Metric(
    "kvguard_findings_total",
    "counter",
    ("check", "kind", "blame"),
    "Findings. One that lasts is counted once.",
)
LAST_FINDING = Metric(
    "kvguard_last_finding_timestamp_seconds",
    "gauge",
    ("check", "kind", "blame"),
    "Unix time of the latest finding by the agent's clock, or 0.",
)
LINK_FINDINGS = Metric(
    "kvguard_link_findings_total",
    "counter",
    ("sender", "blame"),
    "Findings in transfers, by sending worker. A series exists only after a finding.",
)
LAYER_FINDINGS = Metric(
    "kvguard_layer_findings_total",
    "counter",
    ("layer",),
    "Findings, by first bad layer. A series exists only after a finding.",
)
STORE_FINDINGS = Metric(
    "kvguard_store_findings_total",
    "counter",
    ("store",),
    "Findings in loads, by store. A series exists only after a finding.",
)
SCANNED_BYTES = Metric("kvguard_scanned_bytes_total", "counter", ("check",), "Bytes tested for NaN and Inf.")
UNSCANNED_BYTES = Metric(
    "kvguard_unscanned_bytes_total",
    "counter",
    ("check",),
    "Bytes in packed and opaque parts, which only a digest covers.",
)
TRANSFERRED_BYTES = Metric(
    "kvguard_transferred_bytes_total",
    "counter",
    ("coverage",),
    "Bytes of blocks that an engine received or loaded, as scanned, only digested or not covered.",
)
PROMPT_TOKENS = Metric(
    "kvguard_prompt_tokens_total",
    "counter",
    ("source", "status"),
    "Prompt tokens that were served, by where their KV came from and what its check said.",
)
DURATION = Metric(
    "kvguard_check_duration_seconds",
    "histogram",
    ("check",),
    "Time from a check's call to its result.",
    bounds=(0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
)
AUDIT_DIFFERENCE = Metric(
    "kvguard_audit_difference",
    "histogram",
    ("peer", "status"),
    "How far audited KV was from its recomputation, by who had computed it.",
    bounds=(0.003, 0.01, 0.02, 0.04, 0.07, 0.1, 0.2, 0.5, 1.0),
)
DROPPED_EVENTS = Metric(
    "kvguard_events_dropped_total",
    "counter",
    (),
    "Finding events that the agent could not deliver. Their findings are still counted.",
)
WAITING_EVENTS = Metric("kvguard_events_waiting", "gauge", (), "Finding events that are still to be sent.")
HOOK_SECONDS = Metric(
    "kvguard_hook_seconds_total", "counter", ("side",), "Time for which kvguard held an engine's thread."
)
HOOK_ERRORS = Metric(
    "kvguard_hook_errors_total", "counter", ("side",), "Failures of kvguard's own inside an engine's hooks."
)
PADDING_FLAGS = Metric(
    "kvguard_padding_flags_total", "counter", (), "Padding tokens with NaN or Inf, which are no finding."
)
UNGUARDED = Metric(
    "kvguard_unguarded", "gauge", (), "1 if the server is running, and kvguard could not guard it.", True
)
ENABLED = Metric("kvguard_enabled", "gauge", (), "1 while checks are on, 0 while they are turned off.", True)
POLICY = Metric("kvguard_policy", "gauge", ("policy",), "1 for the policy in force, 0 for the others.", True)
SHARE = Metric("kvguard_checked_share", "gauge", (), "The share of requests that is to be checked.", True)
BAD_CONTROL_FILE = Metric(
    "kvguard_control_file_invalid", "gauge", (), "1 while the control file is refused, or is gone.", True
)
WRONG_PROBES = Metric(
    "kvguard_wrong_probes", "gauge", (), "How many probes in a row have found this server wrong.", True
)
AGENT_UP = Metric(
    "kvguard_agent_up", "gauge", (), "1 while heartbeats arrive, 0 once they stop, absent after a clean exit."
)
AUDIT_OUTLIER = Metric(
    "kvguard_audit_outlier", "gauge", (), "1 while audits or probes show that a worker computes wrongly."
)
AGENT_INFO = Metric(
    "kvguard_agent_info", "gauge", ("version", "release", "node"), "1, with what an agent runs and where."
)
SUSPECT = Metric(
    "kvguard_suspect",
    "gauge",
    ("model_name", "kind", "name", "sender", "worker"),
    "The recent findings that point at a suspect, while it is one.",
)
REMOVED = Metric(
    "kvguard_collector_removed_incidents_total",
    "counter",
    ("reason",),
    "Incidents that the collector had stored, and no longer lists.",
)
PEER_UP = Metric("kvguard_collector_peer_up", "gauge", ("peer",), "1 while another collector answers.")
REFUSED = Metric(
    "kvguard_collector_refused_messages_total", "counter", ("reason",), "Messages that the collector refused."
)

FROM_AGENTS = (
    CHECKS,
    UNVERIFIED,
    FINDINGS,
    LAST_FINDING,
    LINK_FINDINGS,
    LAYER_FINDINGS,
    STORE_FINDINGS,
    SCANNED_BYTES,
    UNSCANNED_BYTES,
    TRANSFERRED_BYTES,
    PROMPT_TOKENS,
    DURATION,
    AUDIT_DIFFERENCE,
    DROPPED_EVENTS,
    WAITING_EVENTS,
    HOOK_SECONDS,
    HOOK_ERRORS,
    PADDING_FLAGS,
    UNGUARDED,
    ENABLED,
    POLICY,
    SHARE,
    BAD_CONTROL_FILE,
    WRONG_PROBES,
)
METRICS = (*FROM_AGENTS, AGENT_UP, AGENT_INFO, AUDIT_OUTLIER, SUSPECT, REFUSED, REMOVED, PEER_UP)
