{{- with .Values.upstreamCa }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: reflex-upstream-ca
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "reflex.labels" $ | nindent 4 }}
data:
  ca.pem: {{ toJson . }}
{{- end }}
