{{- if and .Values.collector.enabled .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvguard.metadata" (list $ "" dict) }}
spec:
  podSelector:
    matchLabels: {{- include "kvguard.selector" $ | nindent 6 }}
  # The collector opens no connection of its own, but to its peers and to find them by name.
  policyTypes: [Ingress, Egress]
  {{- if .Values.collector.peers }}
  egress:
    - ports: [{port: 9742}, {port: 53, protocol: UDP}, {port: 53}, {port: 5353, protocol: UDP}, {port: 5353}]
  {{- end }}
  ingress:
    - from: {{ toJson .Values.networkPolicy.agents }}
      ports: [{port: events}]
    {{- range .Values.networkPolicy.nodeNetworks }}
    - from: [{ipBlock: {cidr: {{ quote . }}}}]
      ports: [{port: events}]
    {{- end }}
    - from: {{ toJson .Values.networkPolicy.readers }}
      ports: [{port: http}]
{{- end }}
