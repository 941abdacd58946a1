# For the local stack, and an example where there is no Prometheus Operator.
global:
  scrape_interval: 15s
rule_files: [rules.yaml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]
scrape_configs:
  - job_name: kvguard
    static_configs:
      - targets: [collector:9742]
