"""Paired studies: plans of arms and seeds, their statistics, and their reports."""

import importlib
from typing import TYPE_CHECKING, Any

from ovp_jax.experiments.reporting.summary import ArmSummary
from ovp_jax.experiments.scores import ScoreComparison, compare_scores

if TYPE_CHECKING:
    from ovp_jax.experiments.reporting.report import redraw
    from ovp_jax.experiments.runner import run_study

__all__ = ["ArmSummary", "ScoreComparison", "compare_scores", "redraw", "run_study"]

_LAZY_MODULES = {"redraw": "reporting.report", "run_study": "runner"}


def __getattr__(name: str) -> Any:
    """Imports the training code on first use, since `compare_scores` needs none of it."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
