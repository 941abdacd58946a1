{{- if .Values.dashboards.enabled }}
{{- range list "fleet" "worker" }}
---
apiVersion: v1
kind: ConfigMap
{{ include "kvguard.metadata" (list $ (printf "-%s" .) $.Values.dashboards.labels) }}
data:
  kvguard-{{ . }}.json: |
    {{- $.Files.Get (printf "files/%s.json" .) | nindent 4 }}
{{- end }}
{{- end }}
