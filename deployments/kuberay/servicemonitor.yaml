# Has the Prometheus Operator scrape rayservice.yaml; see docs/monitoring.md.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: warmslot
  labels:
    release: prometheus # Whatever your Prometheus's serviceMonitorSelector asks for.
spec:
  selector:
    matchLabels:
      ray.io/serve: warmslot-serve # KubeRay puts this on warmslot-serve-svc.
  endpoints:
    - port: serve
      path: /metrics
      interval: 15s
      scrapeTimeout: 10s # /metrics waits up to 5 s for a silent replica.
      # Every pod's proxy gives the same page. With the service's address and no label of their
      # own, the pods become one target.
      relabelings:
        - sourceLabels: [__meta_kubernetes_service_name, __meta_kubernetes_namespace]
          regex: (.+);(.+)
          replacement: $1.$2.svc:8000
          targetLabel: __address__
        - action: labeldrop
          regex: pod|container
