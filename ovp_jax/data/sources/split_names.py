"""Parses the split names used in directories and CSV files."""

import re
from collections.abc import Iterable

SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

_SYNONYMS = SPLIT_NAMES | {
    "training": "train",
    "testing": "test",
    "validate": "val",
    "dev": "val",
    "eval": "eval",
    "evaluation": "eval",
}


def parse_split_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` that denotes a split to "train", "val" or "test".

    "eval" denotes the test split unless another name does.

    >>> parse_split_names(["Training", "seg_test", "valset", "cats"])
    {'Training': 'train', 'seg_test': 'test', 'valset': 'val'}
    """
    splits = {name: split for name in names if (split := _parse_split_name(name))}
    eval_split = "val" if "test" in splits.values() else "test"
    return {name: eval_split if split == "eval" else split for name, split in splits.items()}


def has_only_split_words(name: str) -> bool:
    """Returns whether `name` has no word that could make it the name of a class.

    >>> has_only_split_words("train_images"), has_only_split_words("bullet_train")
    (True, False)
    """
    return _get_stems(name) <= _SYNONYMS.keys()


def _parse_split_name(name: str) -> str | None:
    stems = _get_stems(name)
    splits = {_SYNONYMS[stem] for stem in stems if stem in _SYNONYMS}
    return splits.pop() if len(splits) == 1 and not {"no", "non", "not"} & stems else None


def _get_stems(name: str) -> set[str]:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {re.sub("(dataset|set|data|images)$", "", word) for word in words} - {""}
