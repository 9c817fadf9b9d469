"""The record of the images that determined a model's weights, which evaluation must exclude."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import UInt64

_PREFIX = "training_record/"
MAX_JSON_DIGESTS = 2**14  # 175 kB; more would be a large part of a compact model's export


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Identifies the training and validation images of a model and of the models it was fine-tuned from.

    Attributes:
      digests: the sorted, distinct values of `Split.get_digests` for those images.
      is_complete: False if some of the training was not recorded, as by release 0.3.1.
      has_legacy_split: whether the last training run used the splits of release 0.3.1.
    """

    digests: UInt64[np.ndarray, "count"]
    is_complete: bool = True
    has_legacy_split: bool = False

    @classmethod
    def create_missing(cls, has_legacy_split: bool = False) -> Self:
        """Returns the record of a model whose training images are unknown."""
        return cls(np.empty(0, np.uint64), is_complete=False, has_legacy_split=has_legacy_split)

    @classmethod
    def pop_from(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Removes the record from the `arrays` of a model file. A file without one predates records."""
        if f"{_PREFIX}digests" not in arrays:
            return cls.create_missing(has_legacy_split=True)
        flags = (bool(arrays.pop(_PREFIX + name).item()) for name in ("is_complete", "has_legacy_split"))
        return cls(arrays.pop(f"{_PREFIX}digests"), *flags)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Inverts `to_json`. An export without `fields` predates records."""
        if not fields:
            return cls.create_missing(has_legacy_split=True)
        digests = np.frombuffer(base64.b64decode(fields["digests"], validate=True), "<u8")
        return cls(digests, bool(fields["is_complete"]), bool(fields["has_legacy_split"]))

    def to_json(self) -> dict[str, Any]:
        """Returns the record for an export's metadata, or a missing one if it exceeds `MAX_JSON_DIGESTS`."""
        record = self.create_missing(self.has_legacy_split) if len(self.digests) > MAX_JSON_DIGESTS else self
        return vars(record) | {"digests": base64.b64encode(record.digests.astype("<u8").tobytes()).decode()}

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {_PREFIX + name: np.atleast_1d(value) for name, value in vars(self).items()}
