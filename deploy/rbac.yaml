# All that the agent needs of the API server: it reads, and never writes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reflex
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: reflex
rules:
  - apiGroups: [""]
    resources: [namespaces, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reflex
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: reflex
subjects:
  - kind: ServiceAccount
    name: reflex
    namespace: kube-system
