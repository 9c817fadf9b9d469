"""Reads an .npz of `x_train`, `y_train`, `x_test`, `y_test` and optional `x_val`, `y_val`, `class_names`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ovp_jax.data.checks import MAX_CLASSES, MAX_PIXELS, check_dataset_size, format_list
from ovp_jax.data.digests import compute_digest
from ovp_jax.data.examples import SPLITS, Examples, Request, Source
from ovp_jax.data.images import DecodedImage, Pixels, Size, resize
from ovp_jax.data.sources.npz import StoredArray, list_members, open_stored_array
from ovp_jax.errors import InputError

_MAX_UNIT_VALUE = 1.001  # 1 plus rounding error; 255 times this still rounds to 255
_MIN_LEVEL_COUNT = 32  # rounding to fewer levels would discard most of the signal


def open_arrays(path: Path, request: Request) -> Source:
    members = list_members(path)
    splits = [
        split
        for split in SPLITS
        if split in request.required_splits or {f"x_{split}", f"y_{split}"} & {*members}
    ]
    names = [f"{axis}_{split}" for split in splits for axis in "xy"]
    if missing_names := [name for name in names if name not in members]:
        raise InputError(
            f"{path} lacks {format_list(missing_names)}; it has {format_list(list(members)) or 'nothing'}. "
            "Write it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    used_members = {name: members[name] for name in (*names, "class_names") if name in members}
    check_dataset_size(
        sum(member.file_size for member in used_members.values()), "Save fewer or smaller images."
    )
    stamp = (
        [(name, member.file_size, member.CRC) for name, member in used_members.items()],
        path.stat().st_mtime_ns,
    )
    arrays = {name: open_stored_array(path, member) for name, member in used_members.items()}
    keeps_legacy_scale = request.legacy and not request.test_only  # only resuming needs the stored pixels
    return Source(path, lambda: stamp, lambda: _read_examples(arrays, splits, keeps_legacy_scale))


def _read_examples(arrays: dict[str, StoredArray], splits: list[str], legacy: bool) -> Examples:
    labels = {split: _read_labels(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in splits}
    shapes = {f"x_{split}": _infer_image_shape(arrays[f"x_{split}"]) for split in splits}
    if len({channels for *_, channels in shapes.values()}) > 1:
        shape_list = format_list([f"{name} has {shape} images" for name, shape in shapes.items()])
        raise InputError(f"{shape_list}. Use the same channel count in all splits.")

    def decode_images(splits: Sequence[str], size: Size | None) -> Iterator[tuple[DecodedImage, str]]:
        for split in splits:
            for pixels in _iter_images(arrays[f"x_{split}"], legacy):
                resized = pixels if size is None else resize(pixels, size)
                yield DecodedImage(resized, compute_digest(pixels)), f"x_{split}"

    class_count = max(int(split_labels.max()) for split_labels in labels.values()) + 1
    class_names = _read_class_names(arrays.get("class_names"), class_count)
    return Examples(class_names, labels, decode_images, has_class_names="class_names" in arrays)


def _read_class_names(names: StoredArray | None, class_count: int) -> tuple[str, ...]:
    if names is None:
        return tuple(map(str, range(class_count)))
    if len(names.shape) != 1 or not class_count <= names.shape[0] <= MAX_CLASSES:
        raise InputError(
            f"class_names has shape {names.shape}. Provide one name for each of {class_count} labels."
        )
    return tuple(
        name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        for chunk in names.iter_chunks()
        for name in chunk.tolist()
    )


def _infer_image_shape(image_array: StoredArray) -> tuple[int, int, int]:
    match image_array.shape:
        case (_, height, width) if width > 3:  # a narrower last axis is the channels of flattened images
            channels = 1
        case (_, height, width, (1 | 3) as channels) | (_, (1 | 3) as channels, height, width):
            pass
        case _:
            raise InputError(
                f"{image_array.name} has shape {image_array.shape}. "
                "Expected (N, H, W), (N, H, W, C) or (N, C, H, W), where C is 1 or 3."
            )
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{image_array.name} has {width}x{height} images, above the limit of {MAX_PIXELS:,} pixels. "
            "Save smaller images."
        )
    return height, width, channels


def _iter_images(image_array: StoredArray, legacy: bool) -> Iterator[Pixels]:
    shape, scale = _infer_image_shape(image_array), _infer_scale(image_array, legacy)
    for chunk in image_array.iter_chunks():
        if chunk.ndim == 4 and chunk.shape[1:] != shape:
            chunk = chunk.transpose(0, 2, 3, 1)
        if chunk.dtype.kind in "bf":
            chunk = np.rint(chunk * np.float32(scale))
        yield from np.ascontiguousarray(chunk, np.uint8).reshape(-1, *shape)


def _infer_scale(image_array: StoredArray, legacy: bool) -> int:
    """Returns the factor that maps floats to [0, 255], from the entire array, since one chunk may be dark."""
    if image_array.dtype == np.uint8:
        return 1
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in image_array.iter_chunks()], np.float64)
    minimum, maximum = extremes.min(), extremes.max()
    if not 0 <= minimum <= maximum <= 255:  # also rejects NaN
        raise InputError(
            f"{image_array.name} ranges from {minimum:g} to {maximum:g}. "
            "Provide pixels from 0 to 255, or floats from 0 to 1, without standardizing them."
        )
    if maximum <= (1 if legacy else _MAX_UNIT_VALUE):
        return 255
    if not legacy and image_array.dtype.kind == "f" and _has_ambiguous_scale(image_array, maximum):
        raise InputError(
            f"{image_array.name} ranges from {minimum:g} to {maximum:g}, "
            "and its values fit neither 0 to 1 nor 0 to 255. "
            f"Clip or rescale it to one of these ranges, as in numpy.clip({image_array.name}, 0, 1)."
        )
    return 1


def _has_ambiguous_scale(image_array: StoredArray, maximum: float) -> bool:
    """Returns whether rounding `image_array` to integers would discard most of its variation."""
    counts = [
        [np.count_nonzero(values) for values in (chunk, chunk != np.rint(chunk), (chunk > 0) & (chunk < 1))]
        for chunk in image_array.iter_chunks()
    ]
    nonzero_count, fractional_count, below_one_count = np.sum(counts, axis=0)
    return fractional_count > 0 and (maximum < _MIN_LEVEL_COUNT or below_one_count > nonzero_count / 2)


def _read_labels(image_array: StoredArray, label_array: StoredArray) -> np.ndarray:
    for array in (image_array, label_array):
        if array.dtype.kind not in "buif":
            raise InputError(
                f"{array.name} has dtype {array.dtype}, but must be numeric. Put names in class_names."
            )
        if not array.shape or math.prod(array.shape) == 0:
            raise InputError(f"{array.name} is empty. Each split needs at least one labelled image.")
    if image_array.shape[0] != label_array.shape[0]:
        raise InputError(
            f"{image_array.name} has {image_array.shape[0]:,} images, "
            f"but {label_array.name} has {label_array.shape[0]:,} labels. "
            "Provide one label per image."
        )
    return np.concatenate([_convert_labels(chunk, label_array) for chunk in label_array.iter_chunks()])


def _convert_labels(labels: np.ndarray, label_array: StoredArray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise InputError(
            f"{label_array.name} has shape {label_array.shape} and is not one-hot. "
            "Provide one class per image."
        )
    values = labels.astype(np.float64)
    is_valid = (values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values))
    if not is_valid.all():
        raise InputError(
            f"{label_array.name} has the label {labels[~is_valid][0]}. "
            f"Labels must be non-negative integers below {MAX_CLASSES:,}."
        )
    return labels.astype(np.int32)
