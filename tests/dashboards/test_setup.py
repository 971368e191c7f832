"""The compose file, the provisioning and the ServiceMonitor agree with what they point at."""

import yaml

from tests.dashboards.prometheus import FOLDER, promtool
from tests.resources import ROOT


def read(path):
    return yaml.safe_load(path.read_text())


SERVICES = read(FOLDER / "compose.yaml")["services"]


def test_promtool_accepts_the_configuration_and_finds_the_alerts():
    assert "alerts.yaml" in promtool("check", "config", FOLDER / "prometheus.yaml")


def test_the_containers_share_the_hosts_loopback_and_listen_only_there():
    assert {service["network_mode"] for service in SERVICES.values()} == {"host"}
    assert SERVICES["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    assert "--web.listen-address=127.0.0.1:9090" in SERVICES["prometheus"]["command"]
    [source] = read(FOLDER / "grafana/datasources.yaml")["datasources"]
    assert source["url"] == "http://127.0.0.1:9090"
    [job] = read(FOLDER / "prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": ["127.0.0.1:8000"]}]


def test_the_mounted_files_exist_and_grafana_looks_where_the_dashboard_is():
    mounts = dict(v.split(":")[:2] for service in SERVICES.values() for v in service["volumes"])
    assert all((FOLDER / name).is_file() for name in mounts if name.startswith("./"))
    [provider] = read(FOLDER / "grafana/dashboards.yaml")["providers"]
    assert mounts["./warmslot.json"] == provider["options"]["path"] + "/warmslot.json"


def test_the_service_monitor_points_at_the_ray_services_port():
    service = read(ROOT / "deployments/kuberay/rayservice.yaml")
    monitor = read(ROOT / "deployments/kuberay/servicemonitor.yaml")["spec"]
    [head] = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in head["ports"]}
    [endpoint] = monitor["endpoints"]
    assert endpoint["relabelings"][0]["replacement"].endswith(f":{ports[endpoint['port']]}")
    label = service["metadata"]["name"] + "-serve"
    assert monitor["selector"]["matchLabels"] == {"ray.io/serve": label}
