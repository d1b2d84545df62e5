{{- define "reflex.labels" -}}
app.kubernetes.io/name: reflex
{{- end }}

{{- define "reflex.monitoringMetadata" -}}
name: reflex
namespace: {{ .Release.Namespace }}
labels:
  {{- include "reflex.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* An agent reads this file once, so a new name is what makes the DaemonSet roll. */}}
{{- define "reflex.upstreamCaFile" -}}
ca-{{ .Values.upstreamCa | sha256sum | trunc 8 }}.pem
{{- end }}

{{/* The agent's flags by name, as JSON. Those in `flags` have the last word. */}}
{{- define "reflex.flags" -}}
{{- $flags := dict "mode" (.Values.mode | default "off") "state-dir" .Values.stateDir }}
{{- $_ := set $flags "config-map" (printf "%s/reflex" .Release.Namespace) }}
{{- $_ := set $flags "http" (printf "[$(NODE_IP)]:%v" .Values.httpPort) }}
{{- if .Values.onlyDns.enabled }}
{{- $_ := set $flags "listen" (printf "[$(NODE_IP)]:%v" .Values.onlyDns.port) }}
{{- $_ := set $flags "dns-service" (printf "%s/%s" .Release.Namespace .Values.onlyDns.serviceName) }}
{{- $_ := set $flags "allow-from" .Values.onlyDns.allowFrom }}
{{- if not .Values.flags.upstream }}
{{- $_ := set $flags "resolv-conf" "/etc/resolv.conf" }}
{{- end }}
{{- end }}
{{- with .Values.upstreamCa }}
{{- $_ := set $flags "upstream-ca" (printf "/etc/reflex/%s" (include "reflex.upstreamCaFile" $)) }}
{{- end }}
{{- mergeOverwrite $flags .Values.flags | toJson }}
{{- end }}
