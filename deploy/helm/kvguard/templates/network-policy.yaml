{{- if and .Values.collector.enabled .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvguard.metadata" (list $ "" dict) }}
spec:
  podSelector:
    matchLabels: {{- include "kvguard.selector" $ | nindent 6 }}
  # The collector opens no connection of its own.
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.agents }}
      ports: [{port: events}]
    - from: {{ toJson .Values.networkPolicy.readers }}
      ports: [{port: http}]
{{- end }}
