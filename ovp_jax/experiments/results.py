"""The schema of `results.json`, from which a study's tables and figures are generated."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ovp_jax._utils.files import check_format_version, write_atomically
from ovp_jax.errors import InputError
from ovp_jax.models.definition import Definition

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Run(_Record):
    """A finished run's metrics. `accuracy` is per epoch, on the test split or, in tuning, on validation."""

    seed: int
    accuracy: list[float] = []
    train_loss: list[float] = []
    train_seconds: float = 0
    test_seconds: float = 0
    diverged_in: int | None = None
    device: str = ""
    fingerprint: str = ""
    folder: str = ""
    definitions: dict[str, Definition] = {}

    @model_validator(mode="after")
    def _check_epochs(self) -> Self:
        if len(self.accuracy) != len(self.train_loss) or not (self.accuracy or self.diverged_in):
            raise ValueError("accuracy and train_loss need one value for each epoch")
        return self

    def compute_score(self, epochs: int) -> float:
        """Returns the mean accuracy of the last `epochs` epochs, or NaN if the run diverged."""
        return np.nan if self.diverged_in else float(np.mean(self.accuracy[-epochs:]))


class Trial(_Record):
    """A point of a tuning grid. It has no `score` if it diverged on any seed."""

    lr: float
    weight_decay: float
    score: float | None


class ChanceLevel(_Record):
    """The accuracy, in percent, of always predicting the most frequent class of a split."""

    accuracy: float = Field(gt=0, le=100)
    image_count: int = Field(ge=1)

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Self:
        return cls(accuracy=100 * np.bincount(labels).max() / len(labels), image_count=len(labels))


class ArmResult(_Record):
    """An arm's runs. `settings` has the non-default settings, including tuned hyperparameters."""

    group: str
    name: str
    settings: dict[str, Any]
    runs: list[Run] = Field(min_length=1)
    trials: list[Trial] = []
    test_chance: ChanceLevel | None = None
    validation_chance: ChanceLevel | None = None

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len({len(run.accuracy) for run in self.finished_runs}) > 1:
            raise ValueError("finished runs must have the same number of epochs")
        return self

    @property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs if not run.diverged_in]


class Results(_Record):
    format_version: int = FORMAT_VERSION
    title: str
    score_epochs: int = Field(1, ge=1)
    target: float | None = None
    software: str = ""
    arms: list[ArmResult] = Field(min_length=1)

    def get_groups(self) -> dict[str, list[ArmResult]]:
        return {arm.group: [other for other in self.arms if other.group == arm.group] for arm in self.arms}


def get_best_trial(trials: Sequence[Trial]) -> Trial:
    """Returns the first trial with the highest score."""
    return max(trials, key=lambda trial: -1 if trial.score is None else trial.score)


def save_results(results: Results, path: Path) -> None:
    text = json.dumps(results.model_dump(exclude_none=False), indent=1)
    compact_text = re.sub(r"\[\n[-+\d.e,\s]*\]", lambda numbers: "".join(numbers[0].split()), text)
    write_atomically(path, f"{compact_text}\n".encode())


def load_results(path: Path) -> Results:
    try:
        stored = json.loads(path.read_bytes())
        check_format_version(stored["format_version"], FORMAT_VERSION, path)
        return Results.model_validate(stored)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, RecursionError, ValidationError):
        raise InputError(f"{path} is corrupt, or is not a study's {RESULTS_FILE}.") from None
