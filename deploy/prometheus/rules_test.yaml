# promtool test rules rules_test.yaml. Each check lists every alert that fires, so each is a silent case for the rest.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: KVGuardNaNInTransfer fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="verify", kind="non_finite", blame="sender"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: &firing group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardNaNInTransfer"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardDigestMismatch fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="verify", kind="digest_mismatch", blame="transit"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardDigestMismatch"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardConfigMismatch fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="verify", kind="config_mismatch", blame="config"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardConfigMismatch"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardNaNInEngine fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="forward", kind="non_finite", blame="worker"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardNaNInEngine"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardPoisonedNullBlock fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="pool", kind="poisoned_null_block", blame="worker"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardPoisonedNullBlock"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardDirtyBlocks fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="recycle", kind="stale_block", blame="worker"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardDirtyBlocks"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardDrill fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="drill", kind="drill", blame="none"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardDrill"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardBadSender fires when most faults have one sender, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p0", blame="transit"}'
        values: _x20 4x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d1", sender="p0", blame="transit"}'
        values: _x20 4x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p1", blame="transit"}'
        values: _x20 1x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d0", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d1", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="KVGuardBadSender"}', value: 1}
          - {labels: '{alertname="KVGuardDigestMismatch"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples: []

  - name: KVGuardBadReceiver fires when most faults have one receiver, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p0", blame="transit"}'
        values: _x20 4x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p1", blame="transit"}'
        values: _x20 4x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d0", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="KVGuardBadReceiver"}', value: 1}
          - {labels: '{alertname="KVGuardDigestMismatch"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples: []

  - name: KVGuardBadLink fires when most faults have one link, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p0", blame="transit"}'
        values: _x20 6x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d1", sender="p1", blame="transit"}'
        values: _x20 1x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d0", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d1", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="KVGuardBadLink"}', value: 1}
          - {labels: '{alertname="KVGuardDigestMismatch"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples: []

  - name: Faults that are spread out name no culprit
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p0", blame="transit"}'
        values: _x20 9x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d1", sender="p0", blame="transit"}'
        values: _x20 9x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p1", blame="transit"}'
        values: _x20 9x70
      - series: 'kvguard_link_findings_total{model_name="m", worker="d1", sender="p1", blame="transit"}'
        values: _x20 9x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d0", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="d1", check="verify", kind="digest_mismatch", blame="transit"}'
        values: 0x19 1190x70
    promql_expr_test:
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="KVGuardDigestMismatch"}', value: 1}

  - name: KVGuardTransfersUnverified fires when it lasts
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_checks_total{model_name="m", check="verify", status="ok"}'
        values: 0+70x30
      - series: 'kvguard_checks_total{model_name="m", check="verify", status="unverified"}'
        values: 0+30x30
      - series: 'kvguard_unverified_total{model_name="m", role="decode", worker="d0", check="verify", reason="no_seal"}'
        values: 0+30x30
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardTransfersUnverified"}', value: 1}

  - name: A cache that is not covered, or a short outage of a sidecar, is not too many unverified
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_checks_total{model_name="m", check="verify", status="unverified"}'
        values: 0+100x30
      - series: 'kvguard_unverified_total{model_name="m", role="decode", worker="d0", check="verify", reason="not_covered"}'
        values: 0+90x30
      - series: 'kvguard_unverified_total{model_name="m", role="decode", worker="d0", check="verify", reason="no_seal"}'
        values: 0x5 100+100x3 400x22
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardCacheNotCovered"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KVGuardCacheNotCovered"}', value: 1}

  - name: KVGuardAgentSilent fires while the pod is ready
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_agent_up{model_name="m", worker="d0", tp_rank="0"}'
        values: 1x5 0x30
      - series: 'kube_pod_status_ready{pod="d0", condition="true"}'
        values: 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KVGuardAgentSilent"}', value: 1}

  - name: KVGuardAgentSilent fires for a sidecar whose engine is heard
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_agent_up{model_name="m", worker="d0", tp_rank="0"}'
        values: 1x5 0x30
      - series: 'kvguard_agent_up{model_name="m", worker="engine/d0", tp_rank="0"}'
        values: 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KVGuardAgentSilent"}', value: 1}

  - name: KVGuardCollectorAbsent fires when it is gone
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x5 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KVGuardCollectorAbsent"}', value: 1}

  - name: KVGuardCollectorAbsent fires when one of several is down
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'up{job="kvguard", instance="b"}'
        values: 1x5 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KVGuardCollectorAbsent"}', value: 1}

  - name: KVGuardEventsDropped fires, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_events_dropped_total{model_name="m", role="decode", worker="d0"}'
        values: 0x9 40x30
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KVGuardEventsDropped"}', value: 1}
      - expr: *firing
        eval_time: 16m
        exp_samples: []

  - name: KVGuardMessagesRefused fires when it lasts
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0 0 0 7x19 8+5x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="KVGuardMessagesRefused"}', value: 1}

  - name: KVGuardSelfTestFailed fires for a new worker, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_unverified_total{model_name="m", role="decode", worker="d0", check="verify", reason="self_test_failed"}'
        values: _x10 3x30
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="KVGuardSelfTestFailed"}', value: 1}
      - expr: *firing
        eval_time: 16m
        exp_samples: []

  - name: A collector's restart fires nothing, though old findings' counters drop
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x40 stale _ 0x30
      - series: 'up{job="kvguard"}'
        values: 1x40 0 0 1x30
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="verify", kind="non_finite", blame="transit"}'
        values: 60x40 stale _ 30x30
      - series: 'kvguard_link_findings_total{model_name="m", worker="d0", sender="p0", blame="transit"}'
        values: 90x40 stale _ 50x30
      - series: 'kvguard_events_dropped_total{model_name="m", role="decode", worker="d0"}'
        values: 90x40 stale _ 50x30
      - series: 'kvguard_unverified_total{model_name="m", role="decode", worker="d0", check="verify", reason="self_test_failed"}'
        values: 90x40 stale _ 50x30
      - series: 'kvguard_agent_up{model_name="m", worker="d0", tp_rank="0"}'
        values: 1x40 stale _ 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 41m
        exp_samples: []
      - expr: *firing
        eval_time: 43m
        exp_samples: []
      - expr: *firing
        eval_time: 46m
        exp_samples: []
      - expr: *firing
        eval_time: 50m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: A worker's restart fires nothing, even with NaN left by its warm-up
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_agent_up{model_name="m", worker="d0", tp_rank="0"}'
        values: 1x40 0x15 1x20
      - series: 'kvguard_agent_up{model_name="m", worker="d0", tp_rank="1"}'
        values: 1x40 0x15 1x20
      - series: 'kube_pod_status_ready{pod="d0", condition="true"}'
        values: 1x40 0x16 1x20
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="pool", kind="warmup_residue", blame="worker"}'
        values: 0x56 3400x20
    promql_expr_test:
      - expr: *firing
        eval_time: 41m
        exp_samples: []
      - expr: *firing
        eval_time: 43m
        exp_samples: []
      - expr: *firing
        eval_time: 46m
        exp_samples: []
      - expr: *firing
        eval_time: 50m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: A rolling update and a scale-down fire nothing, though no agent says goodbye
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_agent_up{model_name="m", worker="old", tp_rank="0"}'
        values: 1x40 0x60
      - series: 'kvguard_agent_up{model_name="m", worker="old", tp_rank="1"}'
        values: 1x41 0x60
      - series: 'kube_pod_status_ready{pod="old", condition="true"}'
        values: 1x41 stale
      - series: 'kvguard_agent_up{model_name="m", worker="new", tp_rank="0"}'
        values: _x39 1x60
      - series: 'kube_pod_status_ready{pod="new", condition="true"}'
        values: _x30 0x9 1x60
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", worker="new", check="verify", kind="non_finite", blame="transit"}'
        values: _x39 0x60
    promql_expr_test:
      - expr: *firing
        eval_time: 41m
        exp_samples: []
      - expr: *firing
        eval_time: 43m
        exp_samples: []
      - expr: *firing
        eval_time: 46m
        exp_samples: []
      - expr: *firing
        eval_time: 50m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: KVGuardSharedTransfer fires alone, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="verify", kind="shared_transfer", blame="router"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardSharedTransfer"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardCacheNotCovered fires after fifteen minutes, and ends with such transfers
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_unverified_total{model_name="m", worker="d0", check="verify", reason="not_covered"}'
        values: 0x19 1+1x20 21x40
    promql_expr_test:
      - expr: *firing
        eval_time: 33m
        exp_samples: []
      - expr: *firing
        eval_time: 37m
        exp_samples:
          - {labels: '{alertname="KVGuardCacheNotCovered"}', value: 1}
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: KVGuardServerUnguarded fires after five minutes, and ends with the server
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_unguarded{model_name="m", worker="d0"}'
        values: 0x19 1x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 23m
        exp_samples: []
      - expr: *firing
        eval_time: 26m
        exp_samples:
          - {labels: '{alertname="KVGuardServerUnguarded"}', value: 1}
      - expr: *firing
        eval_time: 33m
        exp_samples: []

  - name: KVGuardControlFileRefused fires after five minutes, and ends with the fix
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_control_file_invalid{model_name="m", worker="d0"}'
        values: 0x19 1x10 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 23m
        exp_samples: []
      - expr: *firing
        eval_time: 26m
        exp_samples:
          - {labels: '{alertname="KVGuardControlFileRefused"}', value: 1}
      - expr: *firing
        eval_time: 33m
        exp_samples: []

  - name: KVGuardRecomputeMismatch fires for a first finding, and ends
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="audit", kind="recompute_mismatch", blame="unknown"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardRecomputeMismatch"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardWorkerComputesWrongly fires while the collector names a worker
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_audit_outlier{model_name="m", role="prefill", worker="p0"}'
        values: _x20 1x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="KVGuardWorkerComputesWrongly"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []
