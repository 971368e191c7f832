"""A replica fits its profile from its own steps, as they come."""

from dataclasses import astuple, replace

import pytest

from cache import rates
from cache.profile import Work, fit_profile
from cache.rates import RateMeter
from tests.cache.test_profile import KNOWN, timed_steps

PROMPT, DECODE = Work.of([(0, 1000, False)]), Work.of([(1000, 1, True)])


def run(meter, steps):
    for step in steps:
        meter.stepped(*step)
    return meter.read(0).profile


@pytest.fixture
def fits(monkeypatch):
    """The number of steps in each fit."""
    sizes = []
    monkeypatch.setattr(rates, "fit_profile", lambda s: sizes.append(len(s)) or fit_profile(s))
    return sizes


@pytest.mark.parametrize("works", [(PROMPT, DECODE), (DECODE, PROMPT)])
def test_there_is_no_profile_until_it_has_both_computed_a_prompt_and_decoded(works):
    meter, (first, second) = RateMeter(), [(work, KNOWN.step_seconds(work)) for work in works]
    assert run(meter, [first] * 10) is None
    assert run(meter, [second]).step_seconds(PROMPT) == pytest.approx(KNOWN.step_seconds(PROMPT))


def test_rates_settle_after_five_seconds_of_computing():
    meter = RateMeter()
    run(meter, [(PROMPT, 4)])
    assert not meter.read(0).is_settled
    run(meter, [(DECODE, 1)])
    assert meter.read(0).is_settled


def test_a_known_profile_is_found_despite_a_slow_first_step_and_pauses():
    found = run(RateMeter(), [(PROMPT, 5), *timed_steps(KNOWN, 0, outliers=(5,))])
    assert astuple(found) == pytest.approx(astuple(KNOWN), rel=0.15, abs=0)


def test_a_long_run_of_like_steps_neither_piles_up_nor_displaces_the_others(fits):
    meter = RateMeter()
    run(meter, timed_steps(KNOWN, 0))
    num_fits = len(fits)
    found = run(
        meter, [(DECODE, KNOWN.step_seconds(DECODE) * (1 + n % 2 / 9)) for n in range(9000)]
    )
    assert len(fits) > num_fits and max(fits) < 600
    assert found.prefill_seconds(0, 8000) == pytest.approx(KNOWN.prefill_seconds(0, 8000), rel=0.1)


def test_the_profile_follows_a_replica_that_has_slowed_down():
    meter, slower = RateMeter(), replace(KNOWN, token_s=3 * KNOWN.token_s)
    run(meter, timed_steps(KNOWN, 0))
    found = run(meter, timed_steps(slower, 1) * 2)
    assert found.token_s == pytest.approx(slower.token_s, rel=0.1)


def test_fits_grow_rare_and_end_once_the_profile_is_right(fits):
    run(RateMeter(), timed_steps(KNOWN, 0, noise=0.1))
    assert len(fits) < 25
    meter, steps = RateMeter(), timed_steps(KNOWN, 0, noise=0)
    run(meter, steps)
    fits.clear()
    run(meter, steps * 3)
    assert not fits
