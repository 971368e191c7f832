import os
import tempfile

import pytest

from deployments.startup.ray_home import is_alive, ray_home


@pytest.fixture(autouse=True)
def temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def kill_with_its_watchdog(server):
    server.watchdog.suspend()
    server.process.kill()
    server.process.wait()
    server.watchdog.kill()


def test_each_home_has_a_new_token_that_only_its_user_can_read():
    with ray_home() as first, ray_home() as second:
        assert (first / "auth_token").read_text() != (second / "auth_token").read_text()
        assert not (first.stat().st_mode | (first / "auth_token").stat().st_mode) & 0o077
    assert not first.exists()


def test_a_start_removes_what_a_killed_server_left_and_spares_one_that_runs(fake_server, tmp_path):
    running = fake_server("hang()")
    homes = list(tmp_path.glob("warmslot-*"))
    killed = fake_server("hang()")
    kill_with_its_watchdog(killed)
    assert is_alive(killed.child("raylet")) and len(list(tmp_path.glob("warmslot-*"))) == 2
    with ray_home() as home:
        assert set(tmp_path.glob("warmslot-*")) == {home, *homes}
    assert not any(is_alive(process) for process in killed.children if process != killed.watchdog)
    assert all(map(is_alive, running.children))


def test_another_users_home_is_left_alone(fake_server, tmp_path, monkeypatch):
    kill_with_its_watchdog(fake_server("hang()"))
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    with ray_home():
        assert len(list(tmp_path.glob("warmslot-*/auth_token"))) == 2


def test_a_home_that_is_being_made_and_a_link_are_left_alone(tmp_path):
    (tmp_path / "warmslot-home-new").mkdir()
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/auth_token").touch()
    (tmp_path / "warmslot-home-link").symlink_to(tmp_path / "kept")
    with ray_home():
        assert (tmp_path / "warmslot-home-new").exists() and (tmp_path / "kept/auth_token").exists()
