{{- if not .Values.collector.keySecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" (include "kvguard.name" .)) }}
{{- $key := dig "data" "agent.key" (dict "version" 2 "seed" (randAlphaNum 48) | toJson | b64enc) $earlier }}
apiVersion: v1
kind: Secret
{{ include "kvguard.metadata" (list . "-keys" dict) }}
data:
  agent.key: {{ $key }}
  collector.key: {{ $key }}
{{- end }}
