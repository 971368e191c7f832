"""What a local start settles, and what it asks its watchdog to wait for."""

from unittest.mock import Mock

import pytest

from benchmarks.server import free_port
from deployments import local
from deployments.config import LocalSettings
from deployments.startup import private_ray


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_raylet_that_the_gcs_has_given_up_ends_the_server_at_once(monkeypatch, is_alive):
    monkeypatch.setattr(private_ray, "ray", Mock(nodes=lambda: [{"Alive": is_alive}]))
    private_ray.watch_node(watchdog := Mock())
    works, _, seconds = watchdog.probe.call_args.args
    assert works() and seconds < 60
    verdicts = [call.args for call in watchdog.expect.call_args_list]
    assert verdicts == ([] if is_alive else [("Ray's raylet has stopped answering", 0)])


def test_the_controller_is_probed_once_serve_has_started(monkeypatch):
    monkeypatch.setattr(local, "serve", serve := Mock())
    local._start_serve(watchdog := Mock())
    watchdog.cancel.assert_called_once_with(watchdog.expect.call_args.args[0])
    assert watchdog.probe.call_args.args[0] is serve.status


def test_a_slow_first_start_earns_a_restart_more_time():
    local._watch_health(watchdog := Mock(), "127.0.0.1", free_port(), start_s=1000)
    works, _, seconds = watchdog.probe.call_args.args
    assert not works() and seconds == 3240


def test_paths_are_settled_before_ray_starts(monkeypatch, model_dir, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    typed = LocalSettings(model=str(model_dir), request_log="~/log", record_trace="traces")
    [settings] = local._prepare(typed)
    assert (settings.request_log, settings.record_trace) == (
        "/home/someone/log",
        f"{tmp_path}/traces",
    )
