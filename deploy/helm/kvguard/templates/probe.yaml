{{- with .Values.probe }}
{{- if .urls }}
{{- $name := include "kvguard.name" $ }}
{{- $collector := $.Values.collector }}
{{- if not $collector.enabled }}{{ fail "probe.urls needs collector.enabled" }}{{ end }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvguard.metadata" (list $ "-probe" dict) }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: kvguard-probe, app.kubernetes.io/instance: {{ quote $.Release.Name }}}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $collector.imagePullSecrets }}
      nodeSelector: {{ toJson $collector.nodeSelector }}
      tolerations: {{ toJson $collector.tolerations }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- with $collector.user }}
        runAsUser: {{ int64 . }}
        {{- end }}
      containers:
        - name: probe
          image: {{ printf "%s:%s" $collector.image.repository (default $.Chart.AppVersion $collector.image.tag) | quote }}
          imagePullPolicy: {{ $collector.image.pullPolicy }}
          args:
            - probe
            - --every={{ int64 .everySeconds }}
            - --tokens={{ int64 .tokens }}
            - --collector={{ $name }}:9741
            - --key-file=/keys/agent.key
            - --
            {{- range .urls }}
            - {{ quote . }}
            {{- end }}
          {{- with .apiKeySecret }}
          env:
            - name: KVGUARD_API_KEY
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: api-key}}
          {{- end }}
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: {{ default (printf "%s-keys" $name) $collector.keySecret | quote }}
            items: [{key: agent.key, path: agent.key}]
{{- end }}
{{- end }}
