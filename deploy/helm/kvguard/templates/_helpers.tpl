{{/* It always has "kvguard" in it, which is how the alerts know the collector's job. */}}
{{- define "kvguard.name" -}}
{{- ternary .Release.Name (printf "kvguard-%s" .Release.Name) (hasPrefix "kvguard" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "kvguard.selector" -}}
app.kubernetes.io/name: kvguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root, a suffix for the name, and further labels. */}}
{{- define "kvguard.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "kvguard.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "kvguard.selector" $root | nindent 4 }}
    app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
    {{- with index . 2 }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}
