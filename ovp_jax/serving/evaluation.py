"""Evaluates a model on labelled images, for the evaluate command."""

import unicodedata

import numpy as np
from jaxtyping import Int

from ovp_jax.data import Split
from ovp_jax.data.checks import format_list
from ovp_jax.errors import InputError
from ovp_jax.serving.classifier import Classifier


def predict_labels(model: Classifier, split: Split) -> Int[np.ndarray, "count"]:
    """Returns the most probable class of each image of `split`."""
    # The last batch is padded with repeated images, so that it runs on the same backend and program.
    batch_size = min(model.batch_size, len(split))
    batches = np.resize(np.arange(len(split)), (-(-len(split) // batch_size), batch_size))
    return np.concatenate([model(split.take(batch)).argmax(axis=1) for batch in batches])[: len(split)]


def map_to_model_labels(
    model: Classifier, split: Split, class_names: tuple[str, ...], has_class_names: bool = True
) -> Int[np.ndarray, "count"]:
    """Returns the labels of `split`, which index `class_names`, as indices into the classes of `model`.

    Classes are matched by name. Data without class names is matched by index, unless the model's class
    names are numbers too.
    """
    if class_names == model.class_names:
        return split.labels
    class_names = tuple(unicodedata.normalize("NFC", name) for name in class_names)
    if has_class_names:
        labels_by_name = {
            unicodedata.normalize("NFC", name): label for label, name in enumerate(model.class_names)
        }
    elif all(name.isdecimal() for name in model.class_names):
        labels_by_name = {str(int(name)): label for label, name in enumerate(model.class_names)}
    else:
        labels_by_name = {str(label): label for label in range(len(model.class_names))}
    present_names = {class_names[label] for label in np.unique(split.labels)}
    if unknown_names := sorted(present_names - labels_by_name.keys()):
        raise InputError(
            f"The model has no class {format_list(unknown_names)}. "
            f"Its classes are {format_list(model.class_names)}."
        )
    return np.array([labels_by_name.get(name, -1) for name in class_names])[split.labels]
