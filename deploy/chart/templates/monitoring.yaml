{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "reflex.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "reflex.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "reflex.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata := include "reflex.monitoringMetadata" . | fromYaml }}
  {{- dict "name" "reflex-dashboard" "labels" (dict "grafana_dashboard" "1") | mergeOverwrite $metadata | toYaml | nindent 2 }}
data:
  {{- (.Files.Glob "dashboard.json").AsConfig | replace "dashboard.json" "reflex.json" | nindent 2 }}
{{- end }}
