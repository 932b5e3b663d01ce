"""The test for "worse, or noise?", on errors whose truth is known."""

import math
import random

import pytest

from ipuverify._record.samples import Sample, pack, unpack
from ipuverify._report.drift import measure


def drawn(seed, *, cases=30, scale=1, noise=0.05, long=0.2, copies=1):
    """Error depends on the data, and doubles for a long sum. `copies` cases are much the same."""
    draw, samples = random.Random(seed), []
    for _ in range(cases // copies):
        hidden = draw.randint(1024, 1100) if draw.random() < long else draw.randint(48, 96)
        data, level = draw.choice([("normal", 0.3), ("same_sign", 0.4), ("outliers", 0.25)])
        level *= scale * (2 if hidden > 1000 else 1)
        for _ in range(copies):
            rms, case = level * draw.lognormvariate(0, noise), draw.getrandbits(40)
            samples.append(Sample({"hidden": hidden}, data, "nearest", case, 900, True, rms))
    return samples


def directions(rows):
    return {key: drift.direction for key, drift in measure(rows).items() if drift.direction}


@pytest.mark.parametrize("kind", [{}, {"noise": 0.4}, {"noise": 0.2, "copies": 5}])
def test_noise_alone_moves_none_of_many_rows(kind):
    assert not directions({n: (drawn(2 * n, **kind), drawn(2 * n + 1, **kind)) for n in range(200)})


def test_a_rise_of_a_quarter_on_new_cases_shows_in_its_row_alone():
    rows = {n: (drawn(2 * n), drawn(2 * n + 1, scale=1.25 if n == 7 else 1)) for n in range(100)}
    assert directions(rows) == {7: 1}
    assert measure(rows)[7].ratio == pytest.approx(1.25, rel=0.04)


def test_drawing_harder_cases_is_not_getting_worse():
    easy, hard = drawn(0, cases=300, long=0.1), drawn(1, cases=300, long=0.7)
    assert sum(sample.rms for sample in hard) > 1.4 * sum(sample.rms for sample in easy)
    assert measure({0: (easy, hard)})[0].ratio == pytest.approx(1, abs=0.03)


def test_the_luck_of_one_seed_is_not_a_shift():
    def lucky(seed):
        luck = random.Random(seed)
        families = [(drawn(f"{seed} {n}", cases=6), luck.lognormvariate(0, 0.2)) for n in range(5)]
        return [
            sample._replace(seed=5 * seed + n, rms=sample.rms * factor)
            for n, (family, factor) in enumerate(families)
            for sample in family
        ]

    assert not directions({n: (lucky(2 * n), lucky(2 * n + 1)) for n in range(50)})


def test_the_same_cases_show_a_rise_that_new_ones_would_hide():
    noisy = {"noise": 0.6}
    assert directions({0: (drawn(0, **noisy), drawn(1, scale=1.25, **noisy))}) == {}
    assert directions({0: (drawn(0, **noisy), drawn(0, scale=1.25, **noisy))}) == {0: 1}


def test_a_few_common_cases_show_a_rise_among_noisy_new_ones():
    def run(seed, scale=1):
        noisy = {"noise": 0.6, "scale": scale}
        return drawn("common", cases=12, **noisy) + drawn(seed, cases=18, **noisy)

    rows = {n: (run(2 * n), run(2 * n + 1, 1.25 if n == 7 else 1)) for n in range(50)}
    assert directions(rows) == {7: 1}


def test_common_cases_that_repeat_do_not_hide_a_rise_in_the_others():
    common = drawn("common", cases=12)
    assert directions({0: (common + drawn(0), common + drawn(1, scale=1.25))}) == {0: 1}


@pytest.mark.parametrize(("scale", "direction"), [(1.05, 0), (1.15, 1), (0.8, -1)])
def test_a_change_counts_only_above_a_tenth(scale, direction):
    assert measure({0: (drawn(0), drawn(0, scale=scale))})[0].direction == direction


def test_rows_widen_the_margin_unless_they_repeat_exactly():
    def margin(others):
        return measure({"row": (drawn(0), drawn(1))} | dict.fromkeys(range(50), others))[
            "row"
        ].margin

    alone = measure({0: (drawn(0), drawn(1))})[0].margin
    assert margin((drawn(2), drawn(2))) == alone < margin((drawn(2), drawn(3)))


def test_error_that_appears_where_there_was_none_is_worse():
    assert directions({0: (drawn(0, scale=0), drawn(0))}) == {0: 1}


def test_a_few_cases_tell_nothing_unless_they_repeat_exactly():
    few = drawn(0, cases=3)
    rows = {"same": (few, few), "moved": (few, drawn(0, cases=3, scale=2)), "new": (few, drawn(1))}
    assert list(measure(rows)) == ["same"]


def test_a_baseline_keeps_samples_as_they_were():
    samples = [*drawn(0), drawn(1)[0]._replace(params={"shape": [2, 3], "axis": None})]
    assert unpack(pack(samples)) == samples
    with pytest.raises(ValueError, match="out of range"):
        unpack(pack([samples[0]._replace(rms=math.nan)]))
