# Prometheus and Grafana for a `make run` on this machine; see docs/monitoring.md.
# The server listens on 127.0.0.1, which a container reaches only on the host's network.
name: warmslot
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      # Anyone on this machine can look, and nobody can log in with Grafana's default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/warmslot.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/warmslot.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/warmslot.yaml:ro
      - ./warmslot.json:/etc/grafana/dashboards/warmslot.json:ro
volumes:
  prometheus:
