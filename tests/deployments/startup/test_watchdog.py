"""A server works or exits, says why in one line, and leaves nothing behind."""

import signal

import pytest

from deployments.startup.watchdog_deadlines import Deadlines


def line(cause):
    return f"warmslot: the server exits because {cause}\n"


@pytest.mark.parametrize(("name", "title"), [("raylet", "raylet"), ("gcs_server", "GCS")])
def test_the_death_of_a_process_that_ray_needs(fake_server, name, title):
    server = fake_server("hang()").wait_for_hang()
    server.child(name).kill()
    assert server.outcome() == (1, line(f"Ray's {title} has died"))


def test_a_death_is_the_cause_even_if_the_server_trips_over_it_first(fake_server):
    server = fake_server("raylet.kill(); os.waitid(os.P_PID, raylet.pid, os.WEXITED | os.WNOWAIT)")
    assert server.outcome() == (1, line("Ray's raylet has died"))


def test_a_stop_is_silent_and_ends_what_ray_left(fake_server):
    server = fake_server("watchdog.release(); raylet.kill(); raylet.wait(); time.sleep(1)")
    assert server.outcome() == (0, "")


def test_sigkill_of_the_server_ends_even_a_frozen_child(fake_server):
    server = fake_server("hang()").wait_for_hang()
    server.child("sleep").suspend()
    server.process.kill()
    assert server.outcome() == (-signal.SIGKILL, line("its main process has died"))


def test_the_server_does_not_go_on_unwatched(fake_server):
    server = fake_server("hang()").wait_for_hang()
    server.watchdog.kill()
    assert server.outcome() == (1, line("its watchdog process has died"))


@pytest.mark.parametrize("probe", ["False", "1 / 0", "time.sleep(600)"])
def test_a_probe_that_keeps_failing(fake_server, probe):
    server = fake_server(f"watchdog.probe(lambda: {probe}, 'it was ill', 1); hang()")
    assert server.outcome() == (1, line("it was ill for 1 s"))


def test_a_stop_is_bounded_even_if_no_python_can_run(fake_server):
    server = fake_server("watchdog.limit_stop(0.25, 0.5); hang_in_c()").wait_for_hang()
    server.process.terminate()
    assert server.outcome() == (-signal.SIGKILL, line("it did not stop within 0.75 s"))


def test_a_probe_renews_its_deadline_only_when_it_works(fake_server):
    code = """
answers, renewals = [True, False, None, True, False], []
watchdog.expect = lambda *deadline: renewals.append(len(answers))
watchdog.probe(lambda: answers.pop(0) > 0, "it was ill", 1)
while answers:
    time.sleep(0.01)
assert renewals == [5, 4, 1], renewals
"""
    assert fake_server(code).outcome() == (0, "")


def missed_after(deadlines, seconds):
    deadlines.advance(seconds)
    return deadlines.missed()


def test_an_outage_that_ends_in_time_is_forgotten():
    deadlines = Deadlines()
    deadlines.expect("no start", 10)
    deadlines.cancel("no start")
    for _ in range(3):
        deadlines.expect("ill", 100)
        assert missed_after(deadlines, 99) is None
    assert missed_after(deadlines, 1) == "ill"


@pytest.mark.parametrize(
    ("signals", "seconds"),
    [
        ([signal.SIGTERM], 1060),
        ([signal.SIGINT], 60),
        ([signal.SIGTERM, signal.SIGTERM], 60),
        ([signal.SIGTERM, signal.SIGINT], 60),
        ([signal.SIGINT, signal.SIGTERM], 60),
        ([signal.SIGWINCH, signal.SIGTERM], 1060),
    ],
)
def test_a_stop_gets_its_time_though_the_server_is_unhealthy(signals, seconds):
    deadlines = Deadlines()
    deadlines.limit_stop(1000, 60)
    deadlines.expect("ill", 10)
    for number in signals:
        deadlines.signalled(number)
    deadlines.expect("ill", 10)
    assert missed_after(deadlines, seconds - 1) is None
    assert missed_after(deadlines, 1) == f"it did not stop within {seconds} s"


def test_rays_shutdown_is_bounded_without_a_signal_too():
    deadlines = Deadlines()
    deadlines.release()
    assert missed_after(deadlines, 60) == "it did not stop within 60 s"
