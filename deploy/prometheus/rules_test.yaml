# promtool test rules rules_test.yaml. Each check lists every alert that fires, so each is a silent case for the rest.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: KVGuardNaNInTransfer fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - &agent {series: 'kvguard_agent_up{worker="healthy"}', values: 1x200}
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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

  - name: KVGuardProbeFailed fires for a server's first wrong probe, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="probe", worker="d0", check="probe", kind="wrong_answer", blame="worker"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardProbeFailed"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardDrill fires for a new worker's first finding, and ends
    interval: 1m
    input_series:
      - *agent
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

  - name: KVGuardBadSender fires while two collectors name it, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_suspect{instance="a", model_name="m", kind="sender", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
      - series: 'kvguard_suspect{instance="b", model_name="m", kind="sender", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardBadSender"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardBadReceiver fires while two collectors name it, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_suspect{instance="a", model_name="m", kind="receiver", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
      - series: 'kvguard_suspect{instance="b", model_name="m", kind="receiver", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardBadReceiver"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardBadLink fires while two collectors name it, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_suspect{instance="a", model_name="m", kind="link", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
      - series: 'kvguard_suspect{instance="b", model_name="m", kind="link", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardBadLink"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardBadNode fires while two collectors name it, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_suspect{instance="a", model_name="m", kind="node", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
      - series: 'kvguard_suspect{instance="b", model_name="m", kind="node", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardBadNode"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardBadStore fires while two collectors name it, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_suspect{instance="a", model_name="m", kind="store", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
      - series: 'kvguard_suspect{instance="b", model_name="m", kind="store", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardBadStore"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardBadVersion fires while two collectors name it, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_suspect{instance="a", model_name="m", kind="version", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
      - series: 'kvguard_suspect{instance="b", model_name="m", kind="version", name="x", sender="p0", worker="w"}'
        values: _x20 9+5x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardBadVersion"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardTransfersUnverified fires when it lasts
    interval: 1m
    input_series:
      - *agent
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

  - name: KVGuardChecksUnverified fires for a server with no transfers, among many scans that are ok
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_checks_total{model_name="m", role="both", worker="w0", check="recycle", status="ok"}'
        values: 0+9000x30
      - series: 'kvguard_checks_total{model_name="m", role="both", worker="w0", check="store_load", status="ok"}'
        values: 0+10x30
      - series: 'kvguard_checks_total{model_name="m", role="both", worker="w0", check="store_load", status="unverified"}'
        values: 0+90x30
      - series: 'kvguard_unverified_total{model_name="m", role="both", worker="w0", check="store_load", reason="not_sampled"}'
        values: 0+60x30
      - series: 'kvguard_unverified_total{model_name="m", role="both", worker="w0", check="store_load", reason="other_writer"}'
        values: 0+30x30
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardChecksUnverified"}', value: 1}

  - name: Checks that are left out on purpose, and audits that cannot tell, are not too many unverified
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_checks_total{model_name="m", role="both", worker="w0", check="kept_digest", status="ok"}'
        values: 0+10x30
      - series: 'kvguard_checks_total{model_name="m", role="both", worker="w0", check="kept_digest", status="unverified"}'
        values: 0+90x30
      - series: 'kvguard_unverified_total{model_name="m", role="both", worker="w0", check="kept_digest", reason="not_sampled"}'
        values: 0+90x30
      - series: 'kvguard_checks_total{model_name="m", role="both", worker="w0", check="audit", status="unverified"}'
        values: 0+1x30
      - series: 'kvguard_unverified_total{model_name="m", role="both", worker="w0", check="audit", reason="inconclusive"}'
        values: 0+1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  - name: KVGuardInternalErrors fires for a new worker's failed hook, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_hook_errors_total{model_name="m", role="both", worker="w0", side="worker"}'
        values: _x10 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="KVGuardInternalErrors"}', value: 1}
      - expr: *firing
        eval_time: 22m
        exp_samples: []

  - name: KVGuardInternalErrors fires for a device that does not answer
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_hook_errors_total{model_name="m", role="both", worker="w0", side="worker"}'
        values: 0x40
      - series: 'kvguard_unverified_total{model_name="m", role="both", worker="w0", check="recycle", reason="device_timeout"}'
        values: 0x10 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KVGuardInternalErrors"}', value: 1}

  - name: A cache that is not covered, or a short outage of a sidecar, is not too many unverified
    interval: 1m
    input_series:
      - *agent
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
          - {labels: '{alertname="KVGuardNothingVerified"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KVGuardCacheNotCovered"}', value: 1}
          - {labels: '{alertname="KVGuardNothingVerified"}', value: 1}

  - name: KVGuardAgentSilent fires while the pod is ready
    interval: 1m
    input_series:
      - *agent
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

  - name: KVGuardCollectorAbsent fires when it is gone
    interval: 1m
    input_series:
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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

  - name: KVGuardEngineBug fires alone, and ends
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_last_finding_timestamp_seconds{model_name="m", role="decode", worker="d0", check="ownership", kind="other_tokens", blame="engine"}'
        values: _x20 1190x30
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KVGuardEngineBug"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples: []

  - name: KVGuardCacheNotCovered fires after fifteen minutes, and ends with such transfers
    interval: 1m
    input_series:
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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
      - *agent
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

  - name: KVGuardNoAgents fires although a drill and a probe report
    interval: 1m
    input_series:
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_agent_up{role="drill", worker="laptop"}'
        values: 1x30
      - series: 'kvguard_agent_up{role="probe", worker="d0"}'
        values: 1x30
      - series: 'kvguard_agent_up{worker="d0"}'
        values: _x20 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="KVGuardNoAgents"}', value: 1}
      - expr: *firing
        eval_time: 22m
        exp_samples: []

  - name: KVGuardServerNotReporting fires for the one server that has no agent
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'vllm:num_requests_running{pod="healthy"}'
        values: 3x60
      - series: 'sglang:num_running_reqs{namespace="unguarded", pod="other"}'
        values: 3x60
      - series: 'vllm:num_requests_running{pod="d1"}'
        values: _x20 3x40
      - series: 'kvguard_agent_up{worker="d1"}'
        values: _x40 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 36m
        exp_samples:
          - {labels: '{alertname="KVGuardServerNotReporting"}', value: 1}
      - expr: *firing
        eval_time: 42m
        exp_samples: []

  - name: KVGuardNothingVerified fires when only the senders are guarded
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_checks_total{model_name="m", worker="p0", check="seal", status="ok"}'
        values: 0+60x60
      - series: 'kvguard_checks_total{model_name="m", worker="d0", check="verify", status="ok"}'
        values: _x30 0+60x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="KVGuardNothingVerified"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples: []

  - name: KVGuardLowCoverage fires for what is not covered, and not for what is left out on purpose
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_transferred_bytes_total{model_name="m", coverage="not_covered"}'
        values: 0+90x60
      - series: 'kvguard_transferred_bytes_total{model_name="m", coverage="scanned"}'
        values: 0+10x60
      - series: 'kvguard_checked_share{model_name="m"}'
        values: 0.1x20 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 38m
        exp_samples:
          - {labels: '{alertname="KVGuardLowCoverage"}', value: 1}

  - name: KVGuardChecksOff fires after an hour, and alone
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_enabled{model_name="m", worker="d0"}'
        values: 0x70 1x10
      - series: 'kvguard_checked_share{model_name="m", worker="d0"}'
        values: 1x80
      - series: 'kvguard_checks_total{model_name="m", worker="d0", check="verify", status="unverified"}'
        values: 0+60x70
      - series: 'kvguard_unverified_total{model_name="m", worker="d0", check="verify", reason="turned_off"}'
        values: 0+60x70
    promql_expr_test:
      - expr: *firing
        eval_time: 59m
        exp_samples: []
      - expr: *firing
        eval_time: 62m
        exp_samples:
          - {labels: '{alertname="KVGuardChecksOff"}', value: 1}
      - expr: *firing
        eval_time: 73m
        exp_samples: []

  - name: KVGuardPeerUnreachable fires when it lasts
    interval: 1m
    input_series:
      - *agent
      - series: 'kvguard_collector_refused_messages_total{job="kvguard", reason="malformed"}'
        values: 0x90
      - series: 'kvguard_collector_peer_up{job="kvguard", peer="b"}'
        values: 1x9 0x20 1x9
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="KVGuardPeerUnreachable"}', value: 1}
      - expr: *firing
        eval_time: 33m
        exp_samples: []
