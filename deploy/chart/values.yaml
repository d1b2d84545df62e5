image:
  # No image is published. Push your own, and name it here.
  repository: reflex
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# serve; observe, which counts and audits but passes every query; or "off".
mode: serve

# With false, the container has only CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN and CAP_NET_RAW.
# It then cannot enter pods' network namespaces, and serves pods by the fallback rule.
privileged: true

# For the pod, such as {type: RuntimeDefault}. A privileged container ignores it.
seccompProfile: {}
# Merged over the chart's own. Capabilities under `add` are given as well as the four.
securityContext: {}
podSecurityContext: {}

# Any other flag of `dns-agent run`, without its dashes. One that repeats takes a list.
#   flags:
#     serve-backends: true
#     stub-zone: ["corp.example=10.50.0.2,10.50.0.3"]
flags: {}

# The certificates, in PEM, that tls:// servers are verified by. Empty for the public roots.
#   --set-file upstreamCa=ca.pem
upstreamCa: ""

# Further ConfigMaps that the agent may read, if CoreDNS's pods mount any with unusual names.
dnsConfigMaps: []

# Serve the whole cluster with no CoreDNS, behind a Service of the chart's own.
onlyDns:
  enabled: false
  serviceName: reflex-dns
  # The kubelet's clusterDNS.
  clusterIP: ""
  # On each node's address.
  port: 1053
  allowFrom: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]

# The probes and the metrics, on each node's address.
httpPort: 9453
# On the node. It holds the lock, the snapshot and the control socket.
stateDir: /var/lib/reflex
# On the node. The container runtime names pods' network namespaces there.
netnsDir: /var/run/netns

# The kernel charges the maps to the container. The limit leaves room for all of them when full,
# about 100 MiB, so raise it along with max-records. A CPU limit would only delay misses.
# The CPU request is the agent's weight on a full node. With 25m, it cannot keep up there.
resources:
  requests:
    cpu: 100m
    memory: 64Mi
  limits:
    memory: 256Mi

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
# Fargate and virtual-kubelet nodes are left out, whatever this says.
affinity: {}
podAnnotations: {}
podLabels: {}
# A node whose agent is being replaced takes the ordinary path meanwhile.
maxUnavailable: 10%

# A FlowSchema and a priority level, which give the agents their own share of each API server.
flowSchema:
  enabled: false
  # The built-in levels have 245 between them.
  shares: 20

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # For all three, such as the `release` label that your Prometheus selects by.
  labels: {}
