{{- define "srt.name" -}}{{ .Release.Name }}-node-agent{{- end -}}

{{- define "srt.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "srt.hook" -}}
name: {{ .Release.Name }}-retire
namespace: {{ .Release.Namespace }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
