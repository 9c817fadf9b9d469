"""On-device data augmentation, as a sequence of `(key, images, targets)` transforms."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

Images = UInt8[Array, "n h w c"]
Targets = Float[Array, "n classes"]
Transform = Callable[[Array, Images, Targets], tuple[Images, Targets]]

MAX_ASPECT_RATIO = 4 / 3  # of a resized crop, relative to the image's


class Augmentation(NamedTuple):
    """The augmentation settings of a run, named as in its config. Zero disables a transform."""

    flip: bool = False
    crop: bool = False
    resized_crop: float = 0
    mixup: float = 0
    cutmix: float = 0


def augment_batch(
    key: Array, images: Images, targets: Targets, settings: Augmentation
) -> tuple[Images, Targets]:
    """Flips, crops and then mixes a batch.

    Args:
      key: the random key. Each transform's random numbers are independent of which others are applied.
      images: a batch of images, in random order.
      targets: their class probabilities.
      settings: the transforms to apply.

    Returns:
      The transformed images and targets, with unchanged shapes.
    """
    flip, crop, min_area, mixup, cutmix = settings
    # An entry's index selects its random key, so append new entries.
    transforms: list[tuple[float, Transform]] = [
        (flip, apply_random_flip),
        (crop and not min_area, apply_random_crop),
        (min_area, partial(apply_random_resized_crop, min_area=min_area)),
        (mixup or cutmix, partial(mix_images, mixup_alpha=mixup, cutmix_alpha=cutmix)),
    ]
    keys = jax.random.split(key, len(transforms))
    for transform_key, (is_enabled, transform) in zip(keys, transforms, strict=True):
        if is_enabled:
            images, targets = transform(transform_key, images, targets)
    return images, targets


def apply_random_flip(key: Array, images: Images, targets: Targets) -> tuple[Images, Targets]:
    """Flips each image horizontally with probability 0.5."""
    is_flipped = jax.random.bernoulli(key, shape=(len(images), 1, 1, 1))
    return jnp.where(is_flipped, images[:, :, ::-1], images), targets


def apply_random_crop(key: Array, images: Images, targets: Targets) -> tuple[Images, Targets]:
    """Pads each image with zeros by an eighth of its shorter side, and randomly crops it to its shape."""
    shape = images.shape[1:]
    padding = min(shape[:2]) // 8
    padded = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    top_offsets, left_offsets = jax.random.randint(key, (2, len(images)), 0, 2 * padding + 1)
    crop_images = jax.vmap(lambda image, top, left: jax.lax.dynamic_slice(image, (top, left, 0), shape))
    return crop_images(padded, top_offsets, left_offsets), targets


def apply_random_resized_crop(
    key: Array, images: Images, targets: Targets, min_area: float
) -> tuple[Images, Targets]:
    """Enlarges a random box of each image to the image's size, as in Inception (Szegedy et al., 2015)."""
    return resize_boxes(images, *sample_crop_boxes(key, len(images), min_area)), targets


def sample_crop_boxes(
    key: Array, count: int, min_area: float
) -> tuple[Float[Array, "count 2"], Float[Array, "count 2"]]:
    """Returns the (top, left) and the (height, width) of random boxes in the unit square.

    The area is uniform from `min_area` to 1, and the aspect ratio is log-uniform among those that fit.
    """
    area_key, ratio_key, position_key = jax.random.split(key, 3)
    log_areas = jnp.log(jax.random.uniform(area_key, (count,), minval=min_area))
    limits = jnp.minimum(math.log(MAX_ASPECT_RATIO), -log_areas)
    log_ratios = jax.random.uniform(ratio_key, (count,), minval=-limits, maxval=limits)
    sizes = jnp.exp(jnp.stack([log_areas - log_ratios, log_areas + log_ratios], axis=1) / 2)
    return jax.random.uniform(position_key, (count, 2)) * (1 - sizes), sizes


def resize_boxes(images: Images, corners: Float[Array, "n 2"], sizes: Float[Array, "n 2"]) -> Images:
    """Enlarges one box of each image bilinearly. `corners` and `sizes` are fractions of its sides."""
    shape = images.shape[1:]

    def resize_box(image: Array, corner: Array, size: Array) -> Array:
        translation = -corner * jnp.array(shape[:2]) / size
        return jax.image.scale_and_translate(image, shape, (0, 1), 1 / size, translation, "linear")

    return _round_to_uint8(jax.vmap(resize_box)(images.astype(jnp.float32), corners, sizes))


def mix_images(
    key: Array, images: Images, targets: Targets, mixup_alpha: float, cutmix_alpha: float
) -> tuple[Images, Targets]:
    """Mixes each image with the previous one in the batch, and their targets in the same proportion.

    Mixup (Zhang et al., 2018) blends the two images, and CutMix (Yun et al., 2019) pastes a box. The
    proportion follows Beta(alpha, alpha). If neither alpha is zero, each image gets either at random.
    """
    method_key, proportion_key, box_key = jax.random.split(key, 3)
    count, height, width, _ = images.shape
    mixup_probability = bool(mixup_alpha) / (bool(mixup_alpha) + bool(cutmix_alpha))
    is_mixup = jax.random.bernoulli(method_key, mixup_probability, (count,))
    alphas = jnp.where(is_mixup, mixup_alpha, cutmix_alpha)
    proportions = jax.random.beta(proportion_key, alphas, alphas)
    box_masks = _sample_box_masks(box_key, proportions, height, width)
    pixel_weights = jnp.where(is_mixup[:, None, None], proportions[:, None, None], box_masks)

    def blend(values: Array, weights: Array) -> Array:
        return (1 - weights) * values + weights * jnp.roll(values, 1, axis=0)

    mixed_images = _round_to_uint8(blend(images, pixel_weights[..., None]))
    return mixed_images, blend(targets, pixel_weights.mean(axis=(1, 2))[:, None])


def _sample_box_masks(key: Array, areas: Float[Array, "n"], height: int, width: int) -> Array:
    """Returns (n, height, width) masks of boxes with random centers, which the image's border clips."""
    centers = jax.random.uniform(key, (2, len(areas), 1))
    rows, columns = (
        jnp.abs((jnp.arange(side)[None] + 0.5) / side - center) < jnp.sqrt(areas)[:, None] / 2
        for side, center in zip((height, width), centers, strict=True)
    )
    return rows[:, :, None] & columns[:, None, :]


def _round_to_uint8(pixels: Array) -> Images:
    return jnp.round(pixels).astype(jnp.uint8)
