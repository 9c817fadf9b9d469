"""Loads the images on which a command evaluates a model, and reports those that it excludes."""

from dataclasses import replace

from ovp_jax.data import Split
from ovp_jax.data.examples import Request
from ovp_jax.data.loading import load_splits
from ovp_jax.data.splitting import remove_overlap
from ovp_jax.errors import InputError
from ovp_jax.serving import TrainingRecord
from ovp_jax.serving.classifier import Classifier
from ovp_jax.serving.evaluation import map_to_model_labels


def load_model_splits(
    model: Classifier, data: str, test_limit: int | None, *, test_only: bool, whole: bool = False
) -> dict[str, Split]:
    """Loads a dataset in the image format of `model`.

    Args:
      model: the model to evaluate.
      data: the data source.
      test_limit: the maximum number of test images, or None for all.
      test_only: whether only the test split is required.
      whole: the value of --whole.

    Returns:
      The splits by name. The test split has the model's labels, and none of its recorded training images.
    """
    record, channels = model.training_record or TrainingRecord.create_missing(), model.image_shape[-1]
    request = Request(
        model.resizing, channels=channels, test_only=test_only, whole=whole, legacy=record.has_legacy_split
    )
    splits, class_names, has_class_names = load_splits(data, request)
    if request.legacy and not test_only:  # the splits of release 0.3.1 may overlap
        splits = remove_overlap(splits, data)
    test = replace(
        splits["test"], labels=map_to_model_labels(model, splits["test"], class_names, has_class_names)
    )
    return splits | {"test": _apply_training_record(test, record, whole).subset(test_limit)}


def _apply_training_record(split: Split, record: TrainingRecord, include_recorded: bool) -> Split:
    """Returns `split` without the images in `record`, unless `include_recorded`, and prints their count."""
    if not len(record.digests):
        print("The model has no record of its training images, so the accuracy may include some of them.")
        return split
    if not record.is_complete:
        print(
            "The model was fine-tuned from one that has no record of its training images, "
            "so the accuracy may include some of those."
        )
    is_recorded = split.match_digests(record.digests)
    count = f"{is_recorded.sum():,} of {len(split):,} images"
    if include_recorded:
        print(f"Included {count} that the model was trained or validated on, because of --whole.")
        return split
    if is_recorded.all():
        raise InputError(
            f"The model was trained or validated on all {len(split):,} test images. "
            "Use other images, or evaluate on these with evaluate --whole."
        )
    print(f"Excluded {count} that the model was trained or validated on.")
    return split.select(~is_recorded)
