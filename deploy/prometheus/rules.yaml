# `make docs` writes the descriptions, from kvguard/collector/advice.py.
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
          description: "{{ if eq $labels.blame \"sender\" }}If only one sender has these, drain it and look at its GPU. If all have them, the model overflows on some prompts: `KVGUARD_TOKEN_FLAGS=true` finds the layer.{{ else }}{{ if eq $labels.blame \"transit\" }}Begin with the suspect. With many findings and no suspect, go back to the last release of the engine or of NIXL.{{ else }}{{ if eq $labels.blame \"store\" }}Look at the store's disks and memory, and at how it makes its keys. Then clear it.{{ else }}Check `store_load`: Clear the store. Guard all its writers, and give them one folder of digests. Otherwise: Guard the sender too, and have the router pass `kv_transfer_params` on.{{ end }}{{ end }}{{ end }}"
          runbook_url: docs/runbook.md#kvguardnanintransfer
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardDigestMismatch
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"digest_mismatch|source_changed|late_write|bad_reload|known_bad"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} holds KV that has changed since it was digested (blame: {{ $labels.blame }})"
          description: "{{ if eq $labels.kind \"known_bad\" }}Begin with this worker's earlier incident, which found the block.{{ else }}{{ if eq $labels.blame \"transit\" }}Begin with the suspect. With many findings and no suspect, go back to the last release of the engine or of NIXL.{{ else }}{{ if eq $labels.blame \"sender\" }}Look in the sender's log for an expired lease or a preemption.{{ else }}{{ if eq $labels.blame \"store\" }}Look at the store's disks and memory, and at how it makes its keys. Then clear it.{{ else }}{{ if eq $labels.blame \"unknown\" }}The blocks were read after their lease. Find out why requests reach decode late.{{ else }}Check `recheck`: Look in the receiver's log for an aborted transfer into the same blocks. Otherwise: A cached block changed in this worker. If that recurs, drain it and test its GPU's memory.{{ end }}{{ end }}{{ end }}{{ end }}{{ end }}"
          runbook_url: docs/runbook.md#kvguarddigestmismatch
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardConfigMismatch
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"config_mismatch|fp8_range"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} has KV of another model, format, scale or request"
          description: "{{ if eq $labels.blame \"store\" }}Look at the store's disks and memory, and at how it makes its keys. Then clear it.{{ else }}Check `pool` or `seal`: Check the model's `k_scale` and `v_scale`, or serve without an fp8 cache. Check `kept_digest`: The KV scales changed while the block was cached. Restart the worker. If the prompt, adapter or salt differs: Trace the request id through the router, which must send both sides the same request and drop a client's `kv_transfer_params`. Otherwise: Stop routing between the two workers, and roll prefill and decode out together.{{ end }}"
          runbook_url: docs/runbook.md#kvguardconfigmismatch
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardRecomputeMismatch
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind="recompute_mismatch"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} computed some KV again, and got other values"
          description: "{{ if eq $labels.blame \"worker\" }}It disagrees with itself, so drain it and test its GPU.{{ else }}It takes a third worker to show which of two is wrong, so wait for a suspect. If all pairs disagree, compare the engine's release and kernels between prefill and decode.{{ end }}"
          runbook_url: docs/runbook.md#kvguardrecomputemismatch
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardSharedTransfer
        expr: |
          time() - max by (model_name) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind="shared_transfer"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "The router of {{ $labels.model_name }} used one transfer for several prompts"
          description: "Keep the policy `recompute`, or have clients send one prompt in each request."
          runbook_url: docs/runbook.md#kvguardsharedtransfer
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}&blame=router"
      - alert: KVGuardEngineBug
        expr: |
          time() - max by (model_name, kind) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"unwritten_block|other_tokens|missing_block|block_in_use"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "The engine of {{ $labels.model_name }} gave a request blocks that are not its own ({{ $labels.kind }})"
          description: "Report the incident to vLLM or SGLang, with the release, the model and the arguments. If a rollout brought it, go back. Otherwise turn prefix caching off."
          runbook_url: docs/runbook.md#kvguardenginebug
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}&kind={{ $labels.kind | urlquery }}"
      - alert: KVGuardNaNInEngine
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{check=~"forward|logits|kept_digest|pool", kind=~"non_finite|all_masked|bad_token_id|latched_state|state_not_reset"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} computed bad values ({{ $labels.kind }})"
          description: "{{ if eq $labels.kind \"all_masked\" }}Look at the request's grammar, which probably allows no token.{{ else }}{{ if eq $labels.kind \"state_not_reset\" }}Report it to the engine, with the model and the release.{{ else }}Unless the request had a bad transfer too, send its prompt to another worker. If that succeeds, drain this one. If not, the model or a kernel is at fault.{{ end }}{{ end }}"
          runbook_url: docs/runbook.md#kvguardnaninengine
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardPoisonedNullBlock
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind="poisoned_null_block"}[10m])
          ) < 600
        labels:
          severity: critical
        annotations:
          summary: "The null block of {{ $labels.worker }} has NaN or Inf"
          description: "If they were zeroed: If it recurs, a kernel writes the KV of padding: report that to the engine. Otherwise: Restart the worker, with a policy other than `observe`."
          runbook_url: docs/runbook.md#kvguardpoisonednullblock
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardDirtyBlocks
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{kind=~"stale_block|dirty_tail"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} found NaN or Inf in slots that no token holds"
          description: "If they were zeroed: The values are gone. An earlier incident of this worker may show their origin. Otherwise: The values can poison the block's next request. The policy `recompute` zeroes them."
          runbook_url: docs/runbook.md#kvguarddirtyblocks
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardProbeFailed
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{check="probe"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "A probe got wrong answers from {{ $labels.worker }}, or from a server that it was compared with"
          description: "Run `kvguard probe` on this server and on two others. If only this one is wrong, drain it. If all are, go back to the engine's last release."
          runbook_url: docs/runbook.md#kvguardprobefailed
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"
      - alert: KVGuardDrill
        expr: |
          time() - max by (model_name, role, worker, kind, blame) (
            max_over_time(kvguard_last_finding_timestamp_seconds{check="drill"}[2m])
          ) < 120
        labels:
          severity: critical
        annotations:
          summary: "This is a drill from {{ $labels.worker }}. Nothing is wrong."
          description: "Nothing."
          runbook_url: docs/runbook.md#kvguarddrill
          page_url: "http://localhost:9742/?found_by={{ $labels.worker | urlquery }}&kind={{ $labels.kind | urlquery }}&first_blame={{ $labels.blame | urlquery }}"

  - name: kvguard-links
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

  # The collector names these. Several collectors may name the same, and max makes that one alert.
  - name: kvguard-suspects
    interval: 10s
    rules:
      - alert: KVGuardBadSender
        expr: |
          max by (model_name, sender, worker) (max_over_time(kvguard_suspect{kind="sender"}[2m]))
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.sender }} sends corrupt KV, with {{ $value | humanize }} requests hit"
          description: "Take it out of rotation. For the blame `sender` look at its GPU, and for `transit` at its NIC."
          runbook_url: docs/runbook.md#kvguardbadsender
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardBadReceiver
        expr: |
          max by (model_name, worker) (max_over_time(kvguard_suspect{kind="receiver"}[2m]))
        labels:
          severity: critical
        annotations:
          summary: "KV is corrupted on its way into {{ $labels.worker }}, with {{ $value | humanize }} requests hit"
          description: "Take it out of rotation. Look at its NIC, and at its GPU's memory errors."
          runbook_url: docs/runbook.md#kvguardbadreceiver
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardBadLink
        expr: |
          max by (model_name, sender, worker) (max_over_time(kvguard_suspect{kind="link"}[2m]))
        labels:
          severity: critical
        annotations:
          summary: "KV is corrupted between {{ $labels.sender }} and {{ $labels.worker }}, with {{ $value | humanize }} requests hit"
          description: "Move one of the two pods. Look at the ports and cables between their nodes."
          runbook_url: docs/runbook.md#kvguardbadlink
          page_url: "http://localhost:9742/?sender={{ $labels.sender | urlquery }}&found_by={{ $labels.worker | urlquery }}"
      - alert: KVGuardBadNode
        expr: |
          max by (model_name, name) (max_over_time(kvguard_suspect{kind="node"}[2m]))
        labels:
          severity: critical
        annotations:
          summary: "KV is corrupted on the node {{ $labels.name }}, with {{ $value | humanize }} requests hit"
          description: "Cordon the node and drain its workers. Look at its NICs and PCIe errors."
          runbook_url: docs/runbook.md#kvguardbadnode
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}&node={{ $labels.name | urlquery }}"
      - alert: KVGuardBadStore
        expr: |
          max by (model_name, name) (max_over_time(kvguard_suspect{kind="store"}[2m]))
        labels:
          severity: critical
        annotations:
          summary: "The store {{ $labels.name }} gives back corrupt KV, with {{ $value | humanize }} requests hit"
          description: "Look at the store's disks and memory, and at how it makes its keys. Then clear it."
          runbook_url: docs/runbook.md#kvguardbadstore
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}&store={{ $labels.name | urlquery }}"
      - alert: KVGuardBadVersion
        expr: |
          max by (model_name, name) (max_over_time(kvguard_suspect{kind="version"}[2m]))
        labels:
          severity: critical
        annotations:
          summary: "KV is corrupted on the workers that run {{ $labels.name }}, with {{ $value | humanize }} requests hit"
          description: "Stop the rollout, and go back to the release of the other workers."
          runbook_url: docs/runbook.md#kvguardbadversion
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}&version={{ $labels.name | urlquery }}"
      - alert: KVGuardWorkerComputesWrongly
        expr: |
          max by (model_name, role, worker) (max_over_time(kvguard_audit_outlier[2m])) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} computes wrongly, as audits or probes show"
          description: "Take it out of rotation. Compare its image, weights and GPU with a healthy worker's. Empty the prefix caches and the stores that it has filled."
          runbook_url: docs/runbook.md#kvguardworkercomputeswrongly
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"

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
          description: "For `no_seal`, guard the senders, and check the router and the side channel's port. For `over_budget`, give the sidecars more cores."
          runbook_url: docs/runbook.md#kvguardtransfersunverified
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}"
      # Each check counts by itself, since the scans of recycled blocks far outnumber the others.
      - alert: KVGuardChecksUnverified
        expr: |
          sum by (model_name, role, worker, check) (
            rate(kvguard_unverified_total{check!~"audit|audit_token|ownership", reason!~"empty|opaque|not_covered|lossy_store|turned_off|not_sampled"}[5m])
          )
          / (
            sum by (model_name, role, worker, check) (rate(kvguard_checks_total[5m]))
            - (
              sum by (model_name, role, worker, check) (rate(kvguard_unverified_total{reason=~"empty|turned_off|not_sampled"}[5m]))
              or 0 * sum by (model_name, role, worker, check) (rate(kvguard_checks_total[5m]))
            )
          ) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.check }} checks of {{ $labels.worker }} are unverified"
          description: "For `other_writer` or `not_kept`, give a store's writers one folder of digests. For `over_budget`, give the sidecar more cores. For `overloaded` or `timeout`, lower `share`."
          runbook_url: docs/runbook.md#kvguardchecksunverified
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - record: rank:kvguard_own_errors:sum
        expr: |
          sum by (model_name, role, worker, tp_rank, pp_rank, dp_rank) (
            kvguard_hook_errors_total or kvguard_unverified_total{reason=~"internal_error|device_timeout"}
          )
      # A new worker's series may be born above zero, which increase() would not count.
      - alert: KVGuardInternalErrors
        expr: |
          count by (model_name, role, worker) (
            rank:kvguard_own_errors:sum
            > (max_over_time(rank:kvguard_own_errors:sum[30m] offset 10m) or 0 * rank:kvguard_own_errors:sum)
          )
        labels:
          severity: warning
        annotations:
          summary: "kvguard itself has failed in {{ $labels.worker }}, and left something unchecked"
          description: "Report the traceback, with the output of `kvguard doctor`. For `device_timeout`, look for a hung GPU."
          runbook_url: docs/runbook.md#kvguardinternalerrors
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardCacheNotCovered
        expr: |
          sum by (model_name) (rate(kvguard_unverified_total{check=~"verify|store_load|kept_digest", reason="not_covered"}[15m])) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Some of the cache of {{ $labels.model_name }} is not covered, so its checks cannot be ok"
          description: "If the model's cache cannot be covered, silence this alert for it."
          runbook_url: docs/runbook.md#kvguardcachenotcovered
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}"
      - alert: KVGuardServerUnguarded
        expr: |
          max by (model_name, role, worker) (kvguard_unguarded) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} is serving, and kvguard could not guard it"
          description: "Fix the cause and restart. `KVGUARD_REQUIRED=true` keeps such a server from starting."
          runbook_url: docs/runbook.md#kvguardserverunguarded
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardNoAgents
        expr: |
          count(kvguard_collector_refused_messages_total)
          unless count(kvguard_agent_up{role!~"drill|probe"} == 1)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No agent reports to any collector, so nothing is known to be checked"
          description: "Set `KVGUARD_ATTACH` and `KVGUARD_COLLECTOR`. Check the port, the key, and for `hostNetwork` the chart's `networkPolicy.nodeNetworks`."
          runbook_url: docs/runbook.md#kvguardnoagents
          page_url: "http://localhost:9742/"
      # This needs the engines' own metrics, with the label `pod` that the Prometheus Operator adds.
      - record: worker:engine_pods:count
        expr: |
          count by (namespace, worker) (
            label_replace({__name__=~"vllm:num_requests_running|sglang:num_running_reqs", pod!=""}, "worker", "$1", "pod", "(.*)")
          )
      # Only a namespace in which some servers are guarded is taken to want that for all.
      - alert: KVGuardServerNotReporting
        expr: |
          (worker:engine_pods:count unless on (worker) kvguard_agent_up{role!="probe"})
          and on (namespace) (worker:engine_pods:count and on (worker) kvguard_agent_up{role!="probe"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} is serving, and no agent of it reports"
          description: "Guard the pod, or set `KVGUARD_WORKER` to its name."
          runbook_url: docs/runbook.md#kvguardservernotreporting
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardNothingVerified
        expr: |
          sum by (model_name) (rate(kvguard_checks_total{check=~"seal|verify"}[5m]))
          - (
            sum by (model_name) (rate(kvguard_unverified_total{check=~"seal|verify", reason=~"empty|turned_off|not_sampled"}[5m]))
            or 0 * sum by (model_name) (rate(kvguard_checks_total{check=~"seal|verify"}[5m]))
          ) > 0.001
          unless sum by (model_name) (rate(kvguard_checks_total{check="verify", status!="unverified"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} has transfers, and none of them is verified"
          description: "Guard both sides, and give them the same model name."
          runbook_url: docs/runbook.md#kvguardnothingverified
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}"
      - alert: KVGuardLowCoverage
        expr: |
          sum by (model_name) (rate(kvguard_transferred_bytes_total{coverage="not_covered"}[5m]))
          / sum by (model_name) (rate(kvguard_transferred_bytes_total[5m]))
          > 1 - min by (model_name) (kvguard_checked_share) / 2
          unless min by (model_name) (kvguard_enabled) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the bytes that {{ $labels.model_name }} receives are not checked"
          description: "If the model's cache cannot be covered, silence this alert for it."
          runbook_url: docs/runbook.md#kvguardlowcoverage
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}"
      - alert: KVGuardChecksOff
        expr: |
          count by (model_name) (
            count by (model_name, worker) (kvguard_enabled == 0 or kvguard_checked_share == 0)
          )
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The checks of {{ $value }} workers of {{ $labels.model_name }} have been switched off for an hour"
          description: "Turn the checks on again in the control file."
          runbook_url: docs/runbook.md#kvguardchecksoff
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}"
      - alert: KVGuardPeerUnreachable
        expr: |
          max by (job, peer) (kvguard_collector_peer_up == 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A collector cannot read the one at {{ $labels.peer }}, and may miss a suspect"
          description: "Check the peer's address, and that its port 9742 can be reached."
          runbook_url: docs/runbook.md#kvguardpeerunreachable
          page_url: "http://localhost:9742/"
      - alert: KVGuardControlFileRefused
        expr: |
          count by (model_name) (kvguard_control_file_invalid == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Servers of {{ $labels.model_name }} have lost or refused their control file, and keep their last settings"
          description: "Correct or restore the file. Servers read it again within a second."
          runbook_url: docs/runbook.md#kvguardcontrolfilerefused
          page_url: "http://localhost:9742/?model={{ $labels.model_name | urlquery }}"
      # An engine that is scaled down often says no goodbye, so silence alone proves nothing.
      - alert: KVGuardAgentSilent
        expr: |
          count by (model_name, role, worker) (kvguard_agent_up == 0)
          and on (worker) (
            kvguard_agent_up{role!="probe"} == 1
            or label_replace(kube_pod_status_ready{condition="true"} == 1, "worker", "$1", "pod", "(.*)")
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An agent of {{ $labels.worker }} is silent, though the worker is still there"
          description: "If `kvguard doctor` in the pod reaches the collector, a rank hangs: restart the pod."
          runbook_url: docs/runbook.md#kvguardagentsilent
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardCollectorAbsent
        expr: |
          up{job=~".*kvguard.*"} == 0 or absent(kvguard_collector_refused_messages_total)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A kvguard collector cannot be scraped, so its findings page nobody"
          description: "Start it again, or check the ServiceMonitor and the NetworkPolicy. Then look at its page."
          runbook_url: docs/runbook.md#kvguardcollectorabsent
          page_url: "http://localhost:9742/"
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
          description: "Deal with the findings. If they were no storm, the collector was out of reach."
          runbook_url: docs/runbook.md#kvguardeventsdropped
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
      - alert: KVGuardMessagesRefused
        expr: |
          sum by (job, reason) (increase(kvguard_collector_refused_messages_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A collector keeps refusing messages ({{ $labels.reason }})"
          description: "{{ if eq $labels.reason \"newer_schema\" }}Upgrade the collectors before the workers.{{ else }}{{ if eq $labels.reason \"bad_handshake\" }}Give both sides keys from the same run of `kvguard keys`.{{ else }}{{ if eq $labels.reason \"not_stored\" }}Free some of the collector's disk.{{ else }}Find the sender of the message that the collector's log names.{{ end }}{{ end }}{{ end }}"
          runbook_url: docs/runbook.md#kvguardmessagesrefused
          page_url: "http://localhost:9742/"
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
          description: "If only one worker fails, drain it. If all do, go back to the last torch, Triton and driver."
          runbook_url: docs/runbook.md#kvguardselftestfailed
          page_url: "http://localhost:9742/?worker={{ $labels.worker | urlquery }}"
