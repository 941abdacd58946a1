# An example. Put your own pager and ticket queue in the place of the two webhooks.
route:
  receiver: tickets
  # One bad sender raises an alert on every receiver. This makes them one page.
  group_by: [alertname, model_name]
  group_wait: 10s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    - matchers: [severity = critical]
      receiver: pager

inhibit_rules:
  # NaN that was computed or received stays behind in the blocks.
  - source_matchers: [alertname =~ "KVGuardNaNInTransfer|KVGuardNaNInEngine"]
    target_matchers: [alertname = KVGuardDirtyBlocks]
    equal: [model_name, worker]
  # Under `observe`, NaN that was received goes on into the forward pass.
  - source_matchers: [alertname = KVGuardNaNInTransfer, role = decode]
    target_matchers: [alertname = KVGuardNaNInEngine]
    equal: [model_name, worker]
  - source_matchers: [alertname = KVGuardSelfTestFailed]
    target_matchers: [alertname = KVGuardTransfersUnverified]
    equal: [model_name]
  - source_matchers: [alertname = KVGuardNothingVerified]
    target_matchers: [alertname =~ "KVGuardTransfersUnverified|KVGuardCacheNotCovered|KVGuardLowCoverage"]
    equal: [model_name]
  - source_matchers: [alertname =~ "KVGuardTransfersUnverified|KVGuardNothingVerified"]
    target_matchers: [alertname = KVGuardChecksUnverified, check = verify]
    equal: [model_name]

receivers:
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
  - name: tickets
    webhook_configs:
      - url: http://127.0.0.1:5001/tickets
