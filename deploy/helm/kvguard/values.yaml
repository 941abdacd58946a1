collector:
  # False where each sidecar is scraped instead.
  enabled: true
  # Build it from deploy/images/collector.Dockerfile. The tag defaults to the chart's appVersion.
  image: {repository: kvguard-collector, tag: "", pullPolicy: IfNotPresent}
  imagePullSecrets: []
  keepIncidents: 10000
  keepDays: 14
  # A Secret with the files of `kvguard keys`. Without one, the chart makes the Secret RELEASE-keys and keeps
  # it across upgrades. Give one if the chart is rendered with no access to the cluster, as by Argo CD.
  keySecret: ""
  # Without it, incidents survive the container's restart but not the pod's.
  persistence: {enabled: true, size: 1Gi, storageClass: ""}
  # The other collectors of the same workers, such as [kvguard-b:9742]. Each must list all the others.
  peers: []
  # Five thousand agents take about half a core and 600 MiB.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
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
  # At least 16 letters and digits. It allows `kvguard drill URL`, to whoever can read this ConfigMap.
  drill_secret: null

# Runs `kvguard probe --every`. Each probe costs each server up to `tokens` prompt tokens.
probe:
  # Servers of one model. `dns+http://NAME:8000` stands for each pod of a headless Service.
  urls: []
  everySeconds: 300
  tokens: 50000
  # A Secret whose key `api-key` has the servers' API key.
  apiKeySecret: ""

# The ServiceMonitor, the PodMonitor for sidecars and the PrometheusRule. They need the Prometheus Operator.
monitoring:
  enabled: true
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # Where your people can open docs/runbook.md.
  runbookUrl: docs/runbook.md
  # Where they can open the collector's page. The default suits `kubectl port-forward`.
  pageUrl: http://localhost:9742

# Takes suspects out of rotation. Read "Quarantine" in docs/deploying.md first.
quarantine:
  enabled: false
  dryRun: true
  # The key of the label to change, where several would do.
  label: ""
  # HOST:PORT of each router that is no pod of this namespace.
  routers: []
  # The most of a pool that may be out.
  maxShare: 0.25

dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}

networkPolicy:
  enabled: true
  # Who may send events, and who may read metrics and incidents. Each is a list of NetworkPolicy peers.
  agents:
    - podSelector: {}
  # A worker with hostNetwork has its node's address, which no podSelector matches. Such as [10.0.0.0/16].
  nodeNetworks: []
  readers:
    - podSelector: {}
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
