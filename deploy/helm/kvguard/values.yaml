collector:
  # False where each sidecar is scraped instead.
  enabled: true
  # Build it from deploy/images/collector.Dockerfile. The tag defaults to the chart's appVersion.
  image: {repository: kvguard-collector, tag: "", pullPolicy: IfNotPresent}
  imagePullSecrets: []
  keepIncidents: 10000
  keepDays: 14
  # A Secret with collector.key from `kvguard keys`. Without one, events are neither secret nor authenticated.
  keySecret: ""
  # Without it, incidents survive the container's restart but not the pod's.
  persistence: {enabled: false, size: 1Gi, storageClass: ""}
  # A thousand agents take most of a core.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 512Mi}
  # Null on OpenShift, which chooses the user itself.
  user: 65532
  nodeSelector: {}
  tolerations: []

# The control file of the servers, which kvguard guards once they have KVGUARD_ATTACH=true. A change needs no
# restart. What is null keeps each server's own setting. The Component `controls` mounts it.
controls:
  enabled: null
  policy: null
  on_unverified: null
  share: null

# The ServiceMonitor, the PodMonitor for sidecars and the PrometheusRule. They need the Prometheus Operator.
monitoring:
  enabled: true
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # Where your people can open docs/runbook.md.
  runbookUrl: docs/runbook.md

dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}

networkPolicy:
  enabled: true
  # Who may send events, and who may read metrics and incidents. Each is a list of NetworkPolicy peers.
  agents:
    - podSelector: {}
  readers:
    - podSelector: {}
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
