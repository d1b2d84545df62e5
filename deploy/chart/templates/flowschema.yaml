{{- if (.Values.flowSchema).enabled }}
# The agents get their own share of each API server. In kube-system they would otherwise queue with
# the controllers and the scheduler.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: reflex
  labels:
    {{- include "reflex.labels" . | nindent 4 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ .Values.flowSchema.shares | default 20 }}
    lendablePercent: 50
    limitResponse:
      type: Queue
      # All agents are one user, so more queues would be no fairer.
      queuing:
        queues: 1
        handSize: 1
        queueLengthLimit: 500
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: reflex
  labels:
    {{- include "reflex.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration:
    name: reflex
  # Ahead of kube-system-service-accounts, at 900.
  matchingPrecedence: 850
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: reflex
            namespace: {{ .Release.Namespace }}
      resourceRules:
        - verbs: [list, watch]
          apiGroups: ["*"]
          resources: ["*"]
          namespaces: ["*"]
          clusterScope: true
{{- end }}
