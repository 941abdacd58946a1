{{- with .Values.collector }}
{{- if .enabled }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvguard.metadata" (list $ "" dict) }}
spec:
  # Never two at once: an agent that moved from one to the other would be counted twice.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvguard.selector" $ | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvguard.selector" $ | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .imagePullSecrets }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- with .user }}
        runAsUser: {{ int64 . }}
        fsGroup: {{ int64 . }}
        {{- end }}
      containers:
        - name: collector
          image: {{ printf "%s:%s" .image.repository (default $.Chart.AppVersion .image.tag) | quote }}
          imagePullPolicy: {{ .image.pullPolicy }}
          args:
            - collector
            - --events=tcp://*:9741
            - --http=*:9742
            - --advertise=tcp://{{ include "kvguard.name" $ }}.{{ $.Release.Namespace }}:9741
            {{- with .peers }}
            - {{ printf "--peers=%s" (join "," .) | quote }}
            {{- end }}
            - --state-dir=/state
            - --keep-incidents={{ int64 .keepIncidents }}
            - --keep-days={{ int64 .keepDays }}
            - --key-file=/keys/collector.key
          env:
            - {name: SQLITE_TMPDIR, value: /state}
          ports:
            - {name: events, containerPort: 9741}
            - {name: http, containerPort: 9742}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: state
          {{- if .persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ include "kvguard.name" $ }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: keys
          secret:
            secretName: {{ default (printf "%s-keys" (include "kvguard.name" $)) .keySecret | quote }}
            items: [{key: collector.key, path: collector.key}]
---
apiVersion: v1
kind: Service
{{ include "kvguard.metadata" (list $ "" dict) }}
spec:
  selector: {{- include "kvguard.selector" $ | nindent 4 }}
  ports:
    - {name: events, port: 9741, targetPort: events}
    - {name: http, port: 9742, targetPort: http}
{{- if .persistence.enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "kvguard.metadata" (list $ "" dict) }}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote .persistence.size }}}
  {{- with .persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
