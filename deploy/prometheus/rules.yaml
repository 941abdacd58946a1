groups:
  # These read the time of the latest finding, and not a counter. So a new worker's first finding fires, and
  # a counter that is reset does not. max_over_time carries an alert across a collector's restart.
  - name: kvguard-findings
    interval: 10s
    rules:
      - alert: KVGuardNaNInTransfer
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{check=~"seal|verify|source_recheck|store_load", kind="non_finite"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} found NaN or Inf in a transfer or a load (blame: {{ $labels.blame }})"
          runbook_url: docs/runbook.md#kvguardnanintransfer
      - alert: KVGuardDigestMismatch
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"digest_mismatch|source_changed|late_write|bad_reload"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} holds KV that has changed since it was digested (blame: {{ $labels.blame }})"
          runbook_url: docs/runbook.md#kvguarddigestmismatch
      - alert: KVGuardConfigMismatch
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"config_mismatch|fp8_range"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} has KV of another model, format, scale or request"
          runbook_url: docs/runbook.md#kvguardconfigmismatch
      - alert: KVGuardRecomputeMismatch
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind="recompute_mismatch"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} computed some KV again, and got other values"
          runbook_url: docs/runbook.md#kvguardrecomputemismatch
      - alert: KVGuardSharedTransfer
        expr: |
          time() - max by (model_name) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind="shared_transfer"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "The router of {{ $labels.model_name }} used one transfer for several prompts"
          runbook_url: docs/runbook.md#kvguardsharedtransfer
      - alert: KVGuardNaNInEngine
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{check=~"forward|logits|kept_digest|pool", kind=~"non_finite|all_masked|bad_token_id|latched_state|state_not_reset"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} computed bad values ({{ $labels.kind }})"
          runbook_url: docs/runbook.md#kvguardnaninengine
      - alert: KVGuardPoisonedNullBlock
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind="poisoned_null_block"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "The null block of {{ $labels.worker }} has NaN or Inf"
          runbook_url: docs/runbook.md#kvguardpoisonednullblock
      - alert: KVGuardDirtyBlocks
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"stale_block|dirty_tail"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} found NaN or Inf in slots that no token holds"
          runbook_url: docs/runbook.md#kvguarddirtyblocks
      - alert: KVGuardDrill
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{check="drill"}[2m])
          ) < 120
        labels:
          severity: critical
        annotations:
          summary: "This is a drill from {{ $labels.worker }}. Nothing is wrong."
          runbook_url: docs/runbook.md#kvguarddrill

  - name: kvguard-culprits
    interval: 30s
    rules:
      - record: link:kvguard_findings:sum
        expr: |
          sum by (model_name, sender, worker) (kvguard_link_findings_total{blame!="config"})
      # Of the last 15 minutes. A link's series is born above zero, which increase() would not count.
      - record: link:kvguard_findings:recent
        expr: |
          link:kvguard_findings:sum
          - (max_over_time(link:kvguard_findings:sum[1h] offset 15m) or 0 * link:kvguard_findings:sum) > 0
          and on (model_name, worker) time() - kvguard_last_finding_timestamp_seconds{check="verify"} < 900
      - alert: KVGuardBadSender
        expr: |
          sum by (model_name, sender) (link:kvguard_findings:recent) >= 5
          and sum by (model_name, sender) (link:kvguard_findings:recent)
            > on (model_name) group_left 2 / 3 * sum by (model_name) (link:kvguard_findings:recent)
          and count by (model_name, sender) (link:kvguard_findings:recent) > 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.sender }} sent most of the bad transfers, to several receivers"
          runbook_url: docs/runbook.md#kvguardbadsender
      - alert: KVGuardBadReceiver
        expr: |
          sum by (model_name, worker) (link:kvguard_findings:recent) >= 5
          and sum by (model_name, worker) (link:kvguard_findings:recent)
            > on (model_name) group_left 2 / 3 * sum by (model_name) (link:kvguard_findings:recent)
          and count by (model_name, worker) (link:kvguard_findings:recent) > 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} received most of the bad transfers, from several senders"
          runbook_url: docs/runbook.md#kvguardbadreceiver
      - alert: KVGuardBadLink
        expr: |
          sum by (model_name, sender, worker) (link:kvguard_findings:recent) >= 5
          and sum by (model_name, sender, worker) (link:kvguard_findings:recent)
            > on (model_name) group_left 2 / 3 * sum by (model_name) (link:kvguard_findings:recent)
        labels:
          severity: warning
        annotations:
          summary: "Most of the bad transfers went from {{ $labels.sender }} to {{ $labels.worker }}"
          runbook_url: docs/runbook.md#kvguardbadlink
      - alert: KVGuardWorkerComputesWrongly
        expr: |
          max by (model_name, role, worker) (max_over_time(kvguard_audit_outlier[2m])) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} computes other KV than the workers that it is compared with"
          runbook_url: docs/runbook.md#kvguardworkercomputeswrongly

  - name: kvguard-health
    interval: 30s
    rules:
      - alert: KVGuardTransfersUnverified
        expr: |
          sum by (model_name) (rate(kvguard_unverified_total{check="verify", reason!~"empty|not_covered|turned_off|not_sampled"}[5m]))
          / sum by (model_name) (rate(kvguard_checks_total{check="verify"}[5m])) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the transfers of {{ $labels.model_name }} are unverified"
          runbook_url: docs/runbook.md#kvguardtransfersunverified
      - alert: KVGuardCacheNotCovered
        expr: |
          sum by (model_name) (rate(kvguard_unverified_total{check="verify", reason="not_covered"}[15m])) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Some of the cache of {{ $labels.model_name }} is not covered, so its transfers cannot be ok"
          runbook_url: docs/runbook.md#kvguardcachenotcovered
      - alert: KVGuardServerUnguarded
        expr: |
          max by (model_name, role, worker) (kvguard_unguarded) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} is serving, and kvguard could not guard it"
          runbook_url: docs/runbook.md#kvguardserverunguarded
      - alert: KVGuardControlFileRefused
        expr: |
          count by (model_name) (kvguard_control_file_invalid == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Servers of {{ $labels.model_name }} refuse their control file, and keep their last settings"
          runbook_url: docs/runbook.md#kvguardcontrolfilerefused
      # An engine that is scaled down often says no goodbye, so silence alone proves nothing.
      - alert: KVGuardAgentSilent
        expr: |
          count by (model_name, role, worker) (kvguard_agent_up == 0)
          and on (worker) (
            kvguard_agent_up == 1
            or label_replace(kvguard_agent_up{worker=~"engine/.*"} == 1, "worker", "$1", "worker", "engine/(.*)")
            or label_replace(kube_pod_status_ready{condition="true"} == 1, "worker", "$1", "pod", "(.*)")
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An agent of {{ $labels.worker }} is silent, though the worker is still there"
          runbook_url: docs/runbook.md#kvguardagentsilent
      - alert: KVGuardCollectorAbsent
        expr: |
          up{job=~".*kvguard.*"} == 0 or absent(kvguard_collector_refused_messages_total)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A kvguard collector cannot be scraped, so its findings page nobody"
          runbook_url: docs/runbook.md#kvguardcollectorabsent
      - alert: KVGuardEventsDropped
        expr: |
          count by (model_name, role, worker) (
            max by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (kvguard_events_dropped_total)
            > (
              max by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (max_over_time(kvguard_events_dropped_total[30m] offset 5m))
              or 0 * max by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (kvguard_events_dropped_total)
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} dropped finding events. They are counted, but not listed."
          runbook_url: docs/runbook.md#kvguardeventsdropped
      - alert: KVGuardMessagesRefused
        expr: |
          sum by (job, reason) (increase(kvguard_collector_refused_messages_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A collector keeps refusing messages ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#kvguardmessagesrefused
      - alert: KVGuardSelfTestFailed
        expr: |
          count by (model_name, role, worker) (
            sum by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (kvguard_unverified_total{reason="self_test_failed"})
            > (
              sum by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (max_over_time(kvguard_unverified_total{reason="self_test_failed"}[30m] offset 5m))
              or 0 * sum by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (kvguard_unverified_total{reason="self_test_failed"})
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} gave wrong answers in its self-test, and checks nothing"
          runbook_url: docs/runbook.md#kvguardselftestfailed
