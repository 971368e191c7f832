global:
  scrape_interval: 10s
  scrape_timeout: 10s # /metrics waits up to 5 s for a silent replica.
  evaluation_interval: 30s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: warmslot
    static_configs:
      - targets: ["127.0.0.1:8000"]
