{{- with .Values.quarantine }}
{{- if .enabled }}
{{- $name := include "kvguard.name" $ }}
{{- $collector := $.Values.collector }}
apiVersion: v1
kind: ServiceAccount
{{ include "kvguard.metadata" (list $ "-quarantine" dict) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "kvguard.metadata" (list $ "-quarantine" dict) }}
rules:
  # A release from vllm-router makes a pod that never runs, sets its status, and deletes it.
  - {apiGroups: [""], resources: [pods], verbs: [list, patch, create, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [inference.networking.k8s.io, inference.networking.x-k8s.io], resources: [inferencepools], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "kvguard.metadata" (list $ "-quarantine" dict) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-quarantine}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-quarantine, namespace: {{ quote $.Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
{{ include "kvguard.metadata" (list $ "-quarantine" dict) }}
spec:
  # Two at once could each stay within the cap, and together pass it.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: kvguard-quarantine, app.kubernetes.io/instance: {{ quote $.Release.Name }}}
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ $name }}-quarantine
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
        - name: quarantine
          image: {{ printf "%s:%s" $collector.image.repository (default $.Chart.AppVersion $collector.image.tag) | quote }}
          imagePullPolicy: {{ $collector.image.pullPolicy }}
          args:
            - quarantine
            - {{ printf "--label=%s" .label | quote }}
            - {{ printf "--router=%s" (join "," .routers) | quote }}
            - --namespace={{ $.Release.Namespace }}
            - --collector={{ $name }}:9742
            - --max-share={{ .maxShare }}
            {{- if .dryRun }}
            - --dry-run
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 192Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
{{- end }}
