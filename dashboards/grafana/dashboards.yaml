apiVersion: 1
providers:
  - name: warmslot
    type: file
    options:
      path: /etc/grafana/dashboards
