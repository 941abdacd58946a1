apiVersion: v1
kind: ConfigMap
{{ include "kvguard.metadata" (list $ "-controls" dict) }}
data:
  controls: |
    # Each server reads this once a second.
    {{- range $name, $value := .Values.controls }}
    {{- if not (kindIs "invalid" $value) }}
    {{ $name }}: {{ $value }}
    {{- end }}
    {{- end }}
