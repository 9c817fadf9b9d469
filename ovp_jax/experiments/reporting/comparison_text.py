"""Formats a comparison between two arms as a sentence."""

import numpy as np

from ovp_jax.experiments.statistics import ALPHA, Comparison


def format_comparison(comparison: Comparison) -> str:
    divergences = [
        f"{arm.name} diverged on {len(arm.runs) - len(arm.finished_runs)} of {len(arm.runs)} seeds."
        for arm in (comparison.arm, comparison.baseline)
        if len(arm.finished_runs) < len(arm.runs)
    ]
    return " ".join([_format_conclusion(comparison), *divergences])


def _format_conclusion(comparison: Comparison) -> str:
    arm, baseline, (pairs, mean, low, high, _), *_ = comparison
    if not pairs:
        return f"{arm.name} cannot be compared with {baseline.name}."
    if comparison.at_chance:
        arms = f"neither {arm.name} nor {baseline.name}"
        return f"Nothing was learned: {arms} is significantly above chance level."
    if arm.runs == baseline.runs:
        return f"{arm.name} has the same settings as {baseline.name}."
    statement = f"{arm.name} is {abs(mean):.2f} points {'above' if mean >= 0 else 'below'} {baseline.name}"
    if round(mean, 2) == 0:
        statement = f"{arm.name} has the same mean score as {baseline.name}"
    if pairs < len(arm.runs):
        statement += " on the seeds that both finished"
    if np.isnan(low):
        reason = "one seed" if pairs == 1 else "identical differences on every seed"
        return f"{statement}, but significance cannot be tested with {reason}."
    statement += f" (95% confidence interval {low:+.2f} to {high:+.2f})"
    if comparison.is_significant:
        return f"{statement}, which is statistically significant."
    if comparison.adjusted_p < ALPHA:
        return f"{statement}, which is inconclusive, since the more accurate arm also diverged."
    qualifier = " after correction for multiple comparisons" if low > 0 or high < 0 else ""
    return f"{statement}, which is not statistically significant{qualifier}."
