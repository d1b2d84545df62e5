# A small cluster for `dns-agent run --manifests`. `cargo xtask demo` runs it.
apiVersion: v1
kind: Service
metadata: {namespace: kube-system, name: kube-dns}
spec:
  clusterIPs: [10.96.0.10, "fd00:96::a"]
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  namespace: kube-system
  name: kube-dns
  labels: {kubernetes.io/service-name: kube-dns}
addressType: IPv4
ports:
  - {name: dns, port: 53, protocol: UDP}
  - {name: dns-tcp, port: 53, protocol: TCP}
endpoints:
  - addresses: [10.244.0.3]
  - addresses: [10.244.0.4]
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: web}
spec:
  clusterIPs: [10.96.0.20, "fd00:96::20"]
  ports:
    - {name: http, port: 80}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: db}
spec:
  clusterIP: None
  selector: {app: db}
  ports:
    - {name: sql, port: 5432}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  namespace: shop
  name: db
  labels: {kubernetes.io/service-name: db}
addressType: IPv4
ports:
  - {name: sql, port: 5432}
endpoints:
  - {addresses: [10.244.7.1], hostname: db-0}
  - {addresses: [10.244.7.2], hostname: db-1}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: payments}
spec:
  type: ExternalName
  externalName: pay.example
