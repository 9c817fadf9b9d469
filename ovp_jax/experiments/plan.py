"""A study's plan: every arm is trained in every group, on the same seeds."""

import itertools
import os
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from ovp_jax._utils.settings import read_settings, validate_settings
from ovp_jax.config import Config, load_config
from ovp_jax.errors import InputError
from ovp_jax.experiments.tuning import Point, build_grid

PLANS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "configs/studies").glob("*.toml"))}
FACTORIZATION_SETTINGS = (
    "stages",
    "layers",
    "dense_layers",
    "keep_step",
    "factorize_after",
    "refactorize_every",
    "collapse_after",
    "decay_on",
)
PATH_SETTINGS = ("data", "pretrained", "model")
TUNING_SEED = 2**31  # disjoint from the reported seeds, so that tuning cannot overfit them


class Plan(BaseModel):
    """The keys of a plan's TOML file. `docs/study.md` explains them."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    title: str = "Study"
    recipe: str = "vgg11_tqrd"
    settings: dict[str, Any] = {}
    groups: list[dict[str, Any]] = Field([{}], min_length=1, max_length=100)
    arms: dict[str, dict[str, Any]] = Field(min_length=1, max_length=100)
    seeds: int = Field(5, ge=1, le=1000)
    score_epochs: int = Field(1, ge=1)
    target: float | None = Field(None, gt=0, le=100)
    lr_times: list[PositiveFloat] = Field([0.25, 1, 4, 16], min_length=1, max_length=32)
    weight_decay_times: list[NonNegativeFloat] = Field([1, 4, 16], min_length=1, max_length=32)
    max_extensions: int = Field(4, ge=0, le=10)
    tuning_seeds: int = Field(1, ge=1, le=100)
    tuning_validation: float = Field(0.1, gt=0, lt=1)


@dataclass(frozen=True)
class Arm:
    """One arm in one group. `config` has the first seed; `grid` is empty unless the arm is tuned."""

    group: str
    name: str
    config: Config
    grid: tuple[Point, ...]

    def __str__(self) -> str:
        return f"{self.group}: {self.name}"


def load_plan(source: str | os.PathLike[str], **overrides: Any) -> Plan:
    plan = validate_settings(Plan, read_settings(source, PLANS), f"{source}: ")
    return validate_settings(Plan, plan.model_dump(exclude_unset=True) | overrides, "", strict=False)


def load_shared_config(plan: Plan, overrides: Mapping[str, Any], *layers: Mapping[str, Any]) -> Config:
    """Merges settings in increasing precedence: the recipe, the plan, `layers`, then `overrides`."""
    return load_config(plan.recipe, **ChainMap(dict(overrides), *map(dict, reversed(layers)), plan.settings))


def expand_arms(plan: Plan, overrides: Mapping[str, Any]) -> list[Arm]:
    """Validates `plan`, and returns an `Arm` for each combination of group and arm."""
    varied_keys = {key for settings in plan.arms.values() for key in settings}
    if conflicting_keys := sorted(varied_keys & overrides.keys()):
        raise InputError(
            f"Cannot override {conflicting_keys[0]} for all arms, because an arm of this plan sets it."
        )
    _validate_plan(plan)
    path_depth = find_path_depth(load_shared_config(plan, overrides, group) for group in plan.groups)
    arms: dict[tuple[str, str], Arm] = {}
    for group, (name, arm_settings) in itertools.product(plan.groups, plan.arms.items()):
        # A group is named after its settings with the overrides applied, which may merge two groups.
        group_config = load_shared_config(plan, overrides, group)
        keys = [
            "pretrained" if group_config.pretrained else "model",
            "data",
            *(k for k in group if k not in overrides),
        ]
        values = {
            key: abbreviate_setting(key, getattr(group_config, key), path_depth)
            for key in keys
            if key not in varied_keys
        }
        parts = [value if key in ("model", "data") else f"{key} {value}" for key, value in values.items()]
        config = load_shared_config(plan, overrides, group, _remove_tune_key(arm_settings))
        if config.method == "none":  # so that groups which differ only in how they factorize share its runs
            config = config.model_copy(
                update={key: Config.model_fields[key].default for key in FACTORIZATION_SETTINGS}
            )
        arm = Arm(
            ", ".join(parts) or "all",
            name,
            config,
            _build_tuning_grid(plan, config) if arm_settings.get("tune") else (),
        )
        if arms.setdefault((arm.group, name), arm) != arm:
            raise InputError(
                f"Two groups have the same name {arm.group!r}. Make them differ in another setting."
            )
    return list(arms.values())


def _validate_plan(plan: Plan) -> None:
    validate_settings(Config, plan.settings, "In settings: ")
    for name, arm_settings in plan.arms.items():
        if not name.strip() or not name.isprintable():
            raise InputError(f"Invalid arm name {name!r}. Use a non-blank name of printable characters.")
        if not isinstance(arm_settings.get("tune", False), bool):
            raise InputError(
                f"Arm {name!r}: Invalid tune: {arm_settings['tune']!r}. It should be true or false."
            )
    parts = [("In groups: ", group) for group in plan.groups]
    for context, settings in parts + [
        (f"Arm {name!r}: ", _remove_tune_key(arm_settings)) for name, arm_settings in plan.arms.items()
    ]:
        validate_settings(Config, settings, context)
        if "seed" in settings:
            raise InputError(f"{context}seed cannot be set here, since runs are paired by seed.")


def _remove_tune_key(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "tune"}


def abbreviate_setting(key: str, value: Any, path_depth: int = 1) -> Any:
    """Returns a setting as a report shows it, with only the last `path_depth` components of a path."""
    if key in PATH_SETTINGS and value and Path(value).is_absolute():
        return Path(*Path(value).parts[-path_depth:]).as_posix()
    return ",".join(value) if key == "stages" else value


def find_path_depth(configs: Iterable[Config]) -> int:
    """Returns the number of trailing components that distinguishes all the paths in `configs`."""
    paths = {(key, getattr(config, key)) for config in configs for key in PATH_SETTINGS}
    return next(
        depth
        for depth in itertools.count(1)
        if len({(key, abbreviate_setting(key, path, depth)) for key, path in paths}) == len(paths)
    )


def get_trial_config(plan: Plan, config: Config) -> Config:
    """Returns `config` with the validation split and first seed of the tuning trials."""
    # test_limit=1 rules out tuning on the test set.
    return load_config(
        config, validation=config.validation or plan.tuning_validation, test_limit=1, seed=TUNING_SEED
    )


def _build_tuning_grid(plan: Plan, config: Config) -> tuple[Point, ...]:
    grid = build_grid(
        (config.lr * multiplier for multiplier in plan.lr_times),
        (config.weight_decay * multiplier for multiplier in plan.weight_decay_times),
    )
    for point in grid:
        load_config(config, **point._asdict())  # a product may overflow
    return tuple(grid)
