{{- with .Values.monitoring }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvguard.metadata" (list $ "" .labels) }}
spec: {{- $.Files.Get "files/rules.yaml" | replace "docs/runbook.md" .runbookUrl | replace "http://localhost:9742" (.pageUrl | default "http://localhost:9742" | trimSuffix "/") | nindent 2 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "kvguard.metadata" (list $ "-sidecars" .labels) }}
spec:
  selector:
    matchLabels: {kvguard/sidecar: "true"}
  podMetricsEndpoints:
    - port: kvguard-http
      interval: {{ .interval }}
      {{- if $.Values.collector.enabled }}
      # The collector has the rest, which would be counted twice.
      metricRelabelings:
        - {sourceLabels: [__name__], regex: kvguard_collector_refused_messages_total, action: keep}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "kvguard.metadata" (list $ "" .labels) }}
spec:
  selector:
    matchLabels: {{- include "kvguard.selector" $ | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      {{- end }}
{{- end }}
{{- end }}
