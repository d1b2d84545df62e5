{{- $security := include "reflex.securityContext" . | fromJson }}
{{- $added := ($security.capabilities).add | default list }}
{{- $entersPods := or $security.privileged (has "SYS_ADMIN" $added) (has "ALL" $added) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: reflex
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "reflex.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "reflex.labels" . | nindent 6 }}
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A node has one agent, so the old one goes first.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "reflex.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: reflex
      hostNetwork: true
      # The agent must not depend on cluster DNS.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      affinity:
        {{- include "reflex.affinity" . | fromJson | toYaml | nindent 8 }}
      {{- with include "reflex.podSecurityContext" . | fromJson }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          # As variables, the flags also reach the commands that `kubectl exec` runs.
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: REFLEX_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- if $entersPods }}
            - name: REFLEX_PROC_DIR
              value: /host/proc
            {{- end }}
            {{- range $flag, $value := include "reflex.flags" . | fromJson }}
            - name: REFLEX_{{ $flag | replace "-" "_" | upper }}
              {{- if kindIs "slice" $value }}
              value: {{ join (eq $flag "stub-zone" | ternary " " ",") $value | quote }}
              {{- else }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
              {{- end }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.httpPort }}
            {{- if .Values.onlyDns.enabled }}
            - name: dns
              containerPort: {{ .Values.onlyDns.port }}
              protocol: UDP
            - name: dns-tcp
              containerPort: {{ .Values.onlyDns.port }}
              protocol: TCP
            {{- end }}
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
          {{- if and .Values.onlyDns.enabled (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
          # It answers until every kube-proxy has taken it out of the Service.
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml $security | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: state
              mountPath: {{ .Values.stateDir | quote }}
            {{- if .Values.upstreamCa }}
            - name: upstream-ca
              mountPath: /etc/reflex
              readOnly: true
            {{- end }}
            {{- if $entersPods }}
            # With propagation, the agent sees new pods' namespaces, and its copy of a mount does
            # not keep a deleted pod's alive.
            - name: netns
              mountPath: /var/run/netns
              mountPropagation: HostToContainer
              readOnly: true
            - name: proc
              mountPath: /host/proc
              readOnly: true
            {{- end }}
      volumes:
        {{- if .Values.upstreamCa }}
        - name: upstream-ca
          configMap:
            name: reflex-upstream-ca
            items:
              - key: ca.pem
                path: {{ include "reflex.upstreamCaFile" . }}
        {{- end }}
        - name: state
          hostPath:
            path: {{ .Values.stateDir | quote }}
            type: DirectoryOrCreate
        {{- if $entersPods }}
        - name: netns
          hostPath:
            path: {{ .Values.netnsDir | default "/var/run/netns" | quote }}
            type: DirectoryOrCreate
        - name: proc
          hostPath:
            path: /proc
            type: Directory
        {{- end }}
