"""Grid search over learning rate and weight decay, extended while its best point is at an edge."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ovp_jax.experiments.results import ChanceLevel, Trial, get_best_trial
from ovp_jax.experiments.statistics import is_tuning_at_chance

DEFAULT_RATIO = 4.0  # the spacing of an axis that has zero and only one other value


class Point(NamedTuple):
    lr: float
    weight_decay: float


class Edge(NamedTuple):
    """The lowest (`direction=-1`) or highest (`direction=1`) value of the grid's axis `key`."""

    key: str
    direction: int


def build_grid(learning_rates: Iterable[float], weight_decays: Iterable[float]) -> list[Point]:
    """Returns every distinct combination, rounded so that equal products name the same run directory."""
    combinations = itertools.product(learning_rates, weight_decays)
    return list(dict.fromkeys(Point(*(float(f"{value:.12g}") for value in pair)) for pair in combinations))


def search_grid(
    grid: Sequence[Point],
    load_trial: Callable[[Point], Trial | None],
    max_extensions: int,
    chance: ChanceLevel | None,
) -> dict[Point, Trial | None]:
    """Replays the search on the finished trials, so that every process derives the same next points.

    Args:
      grid: the initial points.
      load_trial: returns a point's result, or None if it is unfinished.
      max_extensions: the maximum number of rounds after the initial grid.
      chance: the chance level of the validation split.

    Returns:
      The result of each point so far. The search has finished if none of them is None.
    """
    trials = {point: load_trial(point) for point in grid}
    for _ in range(max_extensions):
        finished = [trial for trial in trials.values() if trial]
        if len(finished) < len(trials) or not (edges := find_best_edges(finished, chance)):
            break
        trials |= {
            point: load_trial(point) for point in extend_grid(list(trials), edges) if point not in trials
        }
    return trials


def find_best_edges(trials: Sequence[Trial], chance: ChanceLevel | None) -> list[Edge]:
    """Returns the edges beyond which a better point may lie.

    There are none if a point that ties for the best score is inside the grid, or if the best score is at
    chance level. If every trial diverged, only a lower learning rate can help.
    """
    if is_tuning_at_chance(trials, chance):
        return []
    edges = _get_edge_values(trials)
    if (best_score := get_best_trial(trials).score) is None:
        return [edge for edge in edges if edge == Edge("lr", -1)]
    edges_by_trial = [
        [edge for edge, value in edges.items() if getattr(trial, edge.key) == value]
        for trial in trials
        if trial.score == best_score
    ]
    return min(edges_by_trial, key=len)


def extend_grid(grid: Sequence[Point], edges: Iterable[Edge]) -> list[Point]:
    """Returns `grid` with one more value beyond each of `edges`, at the ratio of the outermost two."""
    axes = {key: {getattr(point, key) for point in grid} for key in Point._fields}
    for key, direction in edges:
        outermost, *inner = sorted(axes[key] - {0}, reverse=direction > 0)
        axes[key].add(outermost * (outermost / inner[0] if inner else DEFAULT_RATIO))
    return build_grid(*map(sorted, axes.values()))


def get_reachable_points(grid: Sequence[Point], max_extensions: int) -> Sequence[Point]:
    """Returns every point that `search_grid` may try."""
    for _ in range(max_extensions):
        grid = extend_grid(grid, _get_edge_values(grid))
    return grid


def _get_edge_values(grid: Sequence[Point] | Sequence[Trial]) -> dict[Edge, float]:
    """Returns the edges that can be extended: an axis with one value is fixed, and zero is a lower bound."""
    edges: dict[Edge, float] = {}
    for key in Point._fields:
        lowest, *others = sorted({getattr(point, key) for point in grid})
        if others:
            edges |= {Edge(key, -1): lowest, Edge(key, 1): others[-1]}
    return {edge: value for edge, value in edges.items() if value}
