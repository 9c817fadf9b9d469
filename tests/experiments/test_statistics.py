"""Tests of the statistics on simulated studies with known effects."""

import numpy as np
import pytest

from ovp_jax.experiments import redraw
from ovp_jax.experiments.reporting.comparison_text import format_comparison
from ovp_jax.experiments.results import ArmResult, ChanceLevel, Results, Run, Trial, save_results
from ovp_jax.experiments.statistics import (
    apply_holm_correction,
    compare_arms,
    compute_paired_difference,
    is_at_chance,
)


def create_results(scores):
    """Returns results with one arm per row of `scores`. Row 0 is the plain arm; NaN is a diverged run."""

    def create_run(seed, score):
        if np.isnan(score):
            return Run(seed=seed, diverged_in=1)
        return Run(seed=seed, accuracy=[99, score], train_loss=[1, 1])

    arms = [
        ArmResult(
            group="",
            name=f"arm{index}",
            settings={"method": "tqrd" if index else "none"},
            runs=[create_run(*pair) for pair in enumerate(row)],
        )
        for index, row in enumerate(scores)
    ]
    return Results(title="", arms=arms)


def simulate_studies(effects, count):
    """Yields comparisons in which seed variance far exceeds `effects`, so only a paired test finds them."""
    random = np.random.default_rng(0)
    for _ in range(count):
        noise = random.normal(70, 5, (1, 5)) + random.normal(0, 0.3, (1 + len(effects), 5))
        yield compare_arms(create_results(noise + np.array([0, *effects])[:, None]))


def test_family_wise_error_rate_is_controlled():
    studies = list(simulate_studies([0] * 6, 300))
    assert (
        np.mean([any(comparison.is_significant for comparison in comparisons) for comparisons in studies])
        < 0.07
    )
    assert (
        np.mean([any(comparison.score.p < 0.05 for comparison in comparisons) for comparisons in studies])
        > 0.15
    )


def test_known_effect_is_detected_and_covered_by_confidence_interval():
    with_effect, without_effect = zip(*simulate_studies([1.5, 0], 400), strict=True)
    assert np.mean([comparison.is_significant for comparison in with_effect]) > 0.95
    assert (
        0.92
        < np.mean([comparison.score.low < 1.5 < comparison.score.high for comparison in with_effect])
        < 0.98
    )
    assert np.mean([comparison.is_significant for comparison in without_effect]) < 0.08


def test_diverged_arm_is_not_significantly_better():
    (comparison,) = compare_arms(create_results([[70] * 5, [72, 72.1, 71.9, np.nan, np.nan]]))
    assert comparison.adjusted_p < 0.01
    assert not comparison.is_significant
    assert "inconclusive" in format_comparison(comparison)


def test_confidence_interval_and_holm_correction_match_reference_values():
    pairs, mean, low, high, _ = compute_paired_difference(np.array([1.0, 2, 3, np.nan]))
    assert (pairs, mean) == (3, 2)
    assert (low, high) == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    np.testing.assert_allclose(
        apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.9])), [0.09, 0.04, 0.09, 0.9]
    )


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        (
            [[68, 68.1, 67.9]],
            "2.00 points below arm0 (95% confidence interval -2.25 to -1.75), which is statistically",
        ),
        ([[72, 69, 71]], "which is not statistically significant."),
        ([[72, 71.3, 72.7], [70, 71, 69]], "after correction for multiple comparisons"),
        ([[71, 71, 71]], "cannot be tested with identical differences"),
        (
            [[71, np.nan, np.nan]],
            "both finished, but significance cannot be tested with one seed. arm1 diverged on 2 of 3",
        ),
        ([[70, 70, 70.001]], "arm1 has the same mean score as arm0"),
        ([[np.nan] * 3], "cannot be compared"),
    ],
)
def test_format_comparison_text(rows, expected_text):
    assert expected_text in format_comparison(compare_arms(create_results([[70, 70, 70], *rows]))[0])


def test_chance_threshold_matches_binomial_table():
    """For 20 fair trials, P(X >= 15) is 0.021 and P(X >= 14) is 0.058."""
    chance = ChanceLevel.from_labels(np.arange(20) % 2)
    assert [is_at_chance(5 * correct_count, chance, 1) for correct_count in (14, 15)] == [True, False]
    assert is_at_chance(75, chance, test_count=3)
    assert is_at_chance(90, ChanceLevel.from_labels(np.arange(1000) // 900), 1)


@pytest.mark.parametrize(("score", "choice"), [(10.2, "arbitrary"), (60, "first of 2 tied")])
def test_report_states_chance_level_and_ties(score, choice, tmp_path):
    results, chance = (
        create_results([[10, 10, 10], [score, score + 0.01, score]]),
        ChanceLevel(accuracy=10, image_count=1000),
    )
    trials = [Trial(lr=lr, weight_decay=0, score=score) for lr in (0.1, 0.2)]
    update = {"test_chance": chance, "validation_chance": chance, "trials": trials}
    arms = [arm.model_copy(update=update) for arm in results.arms]
    save_results(results.model_copy(update={"arms": arms}), tmp_path / "results.json")
    (tmp_path / "report.md").write_text("my notes")
    (comparison,) = redraw(tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert ("Nothing was learned" in report) == ("points above" not in report) == (score < 11)
    assert comparison.is_significant == (score > 11)
    assert f"| {choice} |" in report
    assert (tmp_path / "report.backup-1.md").read_text() == "my notes"
