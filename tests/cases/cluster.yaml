# The objects behind zone.txt.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: empty}}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: web}
    spec: {clusterIP: 10.96.0.20, ports: [{name: http, port: 80}, {name: stats, port: 8125, protocol: UDP}]}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: dual}
    spec: {clusterIPs: [10.96.0.21, "fd00:96::21"], ports: [{name: http, port: 80}]}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: six}
    spec: {clusterIP: "fd00:96::22", ports: [{port: 80}]}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: db}
    spec: {clusterIP: None, selector: {app: db}, ports: [{name: sql, port: 1}]}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {namespace: shop, name: db-a, labels: {kubernetes.io/service-name: db}}
    addressType: IPv4
    ports: [{name: sql, port: 5432}]
    endpoints:
      - {addresses: [10.244.7.1], hostname: db-0, conditions: {ready: true, terminating: true}}
      - {addresses: [10.244.7.2]}
      - {addresses: [10.244.7.3], hostname: db-2, conditions: {ready: false, serving: true}}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {namespace: shop, name: db-b, labels: {kubernetes.io/service-name: db}}
    addressType: IPv6
    ports: [{name: sql, port: 5432}]
    endpoints:
      - {addresses: ["fd00:7::1"], hostname: db-0}
      - {addresses: ["fd00:7::"]}
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: bare}, spec: {clusterIP: None}}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {namespace: shop, name: bare-a, labels: {kubernetes.io/service-name: bare}}
    addressType: IPv4
    ports: null
    endpoints: [{addresses: [10.244.8.1]}, {addresses: [10.244.8.1]}]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {namespace: shop, name: bare-b, labels: {kubernetes.io/service-name: bare}}
    addressType: IPv4
    ports: [{name: all, port: null}]
    endpoints: [{addresses: [10.244.8.1]}, {addresses: [10.244.8.2]}]
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: idle}, spec: {clusterIP: None, selector: {app: idle}}}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {namespace: shop, name: idle, labels: {kubernetes.io/service-name: idle}}
    addressType: IPv4
    endpoints: null
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: named}, spec: {clusterIP: None}}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {namespace: shop, name: named, labels: {kubernetes.io/service-name: named}}
    addressType: FQDN
    endpoints: [{addresses: [db.example]}]
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: site}
    spec: {type: ExternalName, externalName: web.shop.svc.cluster.local}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: www}
    spec: {type: ExternalName, externalName: site.shop.svc.cluster.local.}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: itself}
    spec: {type: ExternalName, externalName: itself.shop.svc.cluster.local}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: pay}
    spec: {type: ExternalName, externalName: pay.example}
