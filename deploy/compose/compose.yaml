# docker compose -f deploy/compose/compose.yaml up --build
name: kvguard
services:
  collector:
    build: {context: ../.., dockerfile: deploy/images/collector.Dockerfile}
    # It needs no key, since only this stack's own containers can reach the port for events.
    command: [collector, "--events=tcp://*:9741", "--http=*:9742", --state-dir=/state]
    ports: ["127.0.0.1:9742:9742"]
  # It runs once. `docker compose start demo` runs it again.
  demo:
    build:
      context: ../..
      dockerfile: deploy/images/sidecar.Dockerfile
      args: {EXTRAS: "[demo]", TORCH_INDEX: "${TORCH_INDEX:-}"}
    command: [demo, --collector, "tcp://collector:9741"]
    depends_on: [collector, prometheus]
  prometheus:
    image: prom/prometheus:v2.42.0
    command: [--config.file=/config/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["../prometheus:/config:ro"]
    ports: ["127.0.0.1:9090:9090"]
  alertmanager:
    image: prom/alertmanager:v0.25.0
    command: [--config.file=/config/alertmanager.yaml, --storage.path=/alertmanager, --cluster.listen-address=]
    volumes: ["../prometheus:/config:ro"]
    ports: ["127.0.0.1:9093:9093"]
  grafana:
    image: grafana/grafana:12.3.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/fleet.json
    volumes:
      - ./datasource.yaml:/etc/grafana/provisioning/datasources/kvguard.yaml:ro
      - ./dashboards.yaml:/etc/grafana/provisioning/dashboards/kvguard.yaml:ro
      - ../../dashboards:/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
