import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ovp_jax.errors import InputError
from ovp_jax.experiments import compare_scores

SCORES = {
    "plain": [70.1, 70.6, 69.8, 71.0],
    "auto": [71.2, 71.5, 70.9, 72.3],
    "tqrd": [70.5, 70.2, 70.4, 71.1],
}


def test_statistics_match_scipy():
    comparison = compare_scores(SCORES)
    for name, holm_multiplier in [("auto", 2), ("tqrd", 1)]:
        summary, expected = comparison[name], stats.ttest_rel(SCORES[name], SCORES["plain"])
        assert summary.confidence_interval == pytest.approx(tuple(expected.confidence_interval()))
        assert summary.p_value == pytest.approx(expected.pvalue)
        assert summary.adjusted_p_value == pytest.approx(holm_multiplier * expected.pvalue)
        assert (summary.mean, summary.std) == pytest.approx((np.mean(SCORES[name]), stats.tstd(SCORES[name])))
    assert [summary.is_significant for summary in comparison.values()] == [False, True, False]


def test_baseline_is_selectable_and_fractions_get_four_decimals():
    comparison = compare_scores(
        {name: jnp.array(values) / 100 for name, values in SCORES.items()}, baseline="auto"
    )
    assert list(comparison) == ["auto", "plain", "tqrd"]
    assert str(comparison).splitlines()[2].split()[2:7] == ["0.7037", "±", "0.0053", "auto", "-0.0110"]


def test_diverged_seed_is_excluded_and_prevents_significant_gain():
    comparison = compare_scores({"plain": SCORES["plain"], "auto": [np.nan, *SCORES["auto"][1:]]})
    assert comparison["auto"].p_value == pytest.approx(
        stats.ttest_rel(SCORES["auto"][1:], SCORES["plain"][1:]).pvalue
    )
    assert comparison["auto"].p_value < 0.05
    assert str(comparison).endswith("inconclusive")


@pytest.mark.parametrize("scores", [([1], [2]), ([1, 2], [2, 3]), ([1, 2], [np.nan, np.nan])])
def test_differences_without_variance_are_not_testable(scores):
    table = str(compare_scores(dict(zip(["a", "b\x1b[2J\n"], scores, strict=True))))
    assert table.splitlines()[2].startswith(r"b\x1b[2J\n")
    assert table.endswith("not testable")
    assert "nan" not in table


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([[1, 2], [3, 4]], "must be a dict"),
        ({"plain": [1, 2]}, "at least two arms"),
        ({"plain": [1, 2], "b": [1]}, "same number, got {'plain': 2, 'b': 1}"),
        ({"plain": [], "b": []}, r"shape \(0,\)"),
        ({"plain": 1, "b": 2}, r"shape \(\)"),
        ({"plain": [1], "b": ["high"]}, "sequence of numbers"),
        ({"plain": [1], "b": [np.inf]}, "infinity"),
        ({"plain": [1], 2: [1]}, "must be strings"),
        ({"plan": [1], "b": [1]}, "Did you mean 'plan'"),
    ],
)
def test_invalid_scores_raise_input_error(scores, message):
    with pytest.raises(InputError, match=message):
        compare_scores(scores, baseline="plain")
