"""The test for "worse, or noise?", on errors whose truth is known."""

import random

import pytest

from ipuverify._record.samples import Sample
from ipuverify._report.drift import measure


def drawn(seed, *, cases=12, scale=1, noise=0.05, luck=0):
    """The same `seed` gives the same cases. Their errors differ by `noise` with another `luck`."""
    draw, chance, samples = random.Random(seed), random.Random(f"{seed} {luck}"), []
    for _ in range(cases):
        rms = scale * draw.uniform(0.1, 0.9) * chance.lognormvariate(0, noise)
        params = {"hidden": draw.randint(48, 1100)}
        samples.append(Sample(params, "normal", "nearest", draw.getrandbits(40), 900, True, rms))
    return samples


def directions(rows):
    return {key: drift.direction for key, drift in measure(rows).items() if drift.direction}


@pytest.mark.parametrize("noise", [0.05, 0.4])
def test_noise_alone_moves_none_of_many_rows(noise):
    rows = {n: (drawn(n, noise=noise), drawn(n, noise=noise, luck=1)) for n in range(200)}
    assert len(measure(rows)) == 200
    assert not directions(rows)


def test_a_rise_of_a_quarter_shows_in_its_row_alone():
    rows = {n: (drawn(n), drawn(n, luck=1, scale=1.25 if n == 7 else 1)) for n in range(100)}
    assert directions(rows) == {7: 1}
    assert measure(rows)[7].ratio == pytest.approx(1.25, rel=0.05)


def test_a_rise_in_one_pinned_shape_is_not_lost_among_the_others():
    def run(**change):
        return drawn(0, cases=30) + [s._replace(params={}) for s in drawn(1, cases=6, **change)]

    assert directions({0: (run(), run(scale=1.3, luck=1))}) == {0: 1}


def test_drawing_harder_cases_is_not_getting_worse():
    easy, hard = drawn("common") + drawn(0, cases=300), drawn("common") + drawn(1, scale=2)
    assert measure({0: (easy, hard)})[0].ratio == 1


@pytest.mark.parametrize(("scale", "direction"), [(1.05, 0), (1.15, 1), (0.8, -1)])
def test_a_change_counts_only_above_a_tenth(scale, direction):
    assert measure({0: (drawn(0), drawn(0, scale=scale))})[0].direction == direction


def test_rows_widen_the_margin_unless_they_repeat_exactly():
    def margin(others):
        rows = {"row": (drawn(0), drawn(0, luck=1))} | dict.fromkeys(range(50), others)
        return measure(rows)["row"].margin

    alone = measure({0: (drawn(0), drawn(0, luck=1))})[0].margin
    assert margin((drawn(2), drawn(2))) == alone < margin((drawn(2), drawn(2, luck=1)))


def test_error_that_appears_where_there_was_none_is_worse():
    assert directions({0: (drawn(0, scale=0), drawn(0))}) == {0: 1}


def test_a_few_cases_tell_nothing_unless_they_repeat_exactly():
    few = drawn(0, cases=3)
    rows = {"same": (few, few), "moved": (few, drawn(0, cases=3, scale=2)), "new": (few, drawn(1))}
    assert list(measure(rows)) == ["same"]
