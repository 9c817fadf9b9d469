"""Classification metrics, in percent."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True, eq=False)
class ClassificationMetrics:
    """Counts for each class, and the metrics that follow from them. A ratio of 0 to 0 is 0.

    Attributes:
      image_counts: the number of images with each label.
      predicted_counts: the number of images predicted as each class.
      correct_counts: the number of images of each class that were predicted correctly.
    """

    image_counts: Int[np.ndarray, "classes"]
    predicted_counts: Int[np.ndarray, "classes"]
    correct_counts: Int[np.ndarray, "classes"]

    @classmethod
    def from_predictions(
        cls, labels: Int[np.ndarray, "count"], predicted: Int[np.ndarray, "count"], class_count: int
    ) -> Self:
        """Counts the true and the predicted labels of the same images."""
        columns = labels, predicted, labels[labels == predicted]
        return cls(*(np.bincount(column, minlength=class_count) for column in columns))

    @property
    def accuracy(self) -> float:
        return 100 * int(self.correct_counts.sum()) / int(self.image_counts.sum())

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return self.compute_macro_average(self.recall)

    @property
    def recall(self) -> Float[np.ndarray, "classes"]:
        return 100 * self.correct_counts / np.maximum(self.image_counts, 1)

    @property
    def precision(self) -> Float[np.ndarray, "classes"]:
        return 100 * self.correct_counts / np.maximum(self.predicted_counts, 1)

    @property
    def f1(self) -> Float[np.ndarray, "classes"]:
        return 200 * self.correct_counts / np.maximum(self.image_counts + self.predicted_counts, 1)

    def compute_macro_average(self, scores: Float[np.ndarray, "classes"]) -> float:
        """Returns the unweighted mean of `scores` over the classes that have images."""
        return float(scores[self.image_counts > 0].mean())
