"""The Grafana dashboard, the alerts, and a compose file that shows them."""
