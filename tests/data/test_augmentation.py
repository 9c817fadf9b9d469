import jax
import numpy as np
import pytest
import scipy.stats
from PIL import Image

from ovp_jax.data.augmentation import Augmentation, augment_batch, resize_boxes, sample_crop_boxes

KEY = jax.random.key(0)
augment_jit = jax.jit(augment_batch, static_argnums=3)


@pytest.mark.parametrize(("flip", "crop"), [(False, False), (True, False), (False, True), (True, True)])
def test_augmentation_yields_exactly_all_flips_and_shifts(flip, crop):
    image = np.arange(1, 161, dtype=np.uint8).reshape(8, 10, 2)
    expected = {
        np.pad(flipped, [(1, 1), (1, 1), (0, 0)])[top : top + 8, left : left + 10].tobytes()
        for flipped in ([image, image[:, ::-1]] if flip else [image])
        for top, left in (np.ndindex(3, 3) if crop else [(1, 1)])
    }
    images, targets = np.tile(image, (300, 1, 1, 1)), np.eye(300, dtype=np.float32)
    augmented, augmented_targets = augment_jit(KEY, images, targets, Augmentation(flip, crop))
    assert {result.tobytes() for result in np.asarray(augmented)} == expected
    np.testing.assert_array_equal(augmented_targets, targets)


@pytest.mark.parametrize(
    ("flip", "expected"),
    [(False, [27, 17, 18, 10, 26, 10, 19, 19]), (True, [27, 22, 21, 13, 29, 10, 19, 20])],
)
def test_augmentation_matches_release_0_3_1(flip, expected):
    """Stored runs resume identically only if each transform keeps its random numbers."""
    images = np.tile(np.arange(64, dtype=np.uint8).reshape(8, 8, 1), (8, 1, 1, 1))
    augmented, _ = augment_jit(KEY, images, np.eye(8), Augmentation(flip, crop=True))
    assert augmented[:, 2, 2, 0].tolist() == expected


def test_resize_boxes_matches_pillow():
    images = np.random.default_rng(0).integers(256, size=(3, 20, 30, 3), dtype=np.uint8)
    corners, sizes = np.array([[0, 0], [0.13, 0.4], [0.5, 0]]), np.array([[1, 1], [0.6, 0.45], [0.5, 0.3]])
    resized = jax.jit(resize_boxes)(images, corners, sizes)
    for image, corner, size, result in zip(images, corners, sizes, np.asarray(resized), strict=True):
        (top, left), (bottom, right) = corner * (20, 30), (corner + size) * (20, 30)
        expected = Image.fromarray(image).resize(
            (30, 20), Image.Resampling.BILINEAR, (left, top, right, bottom)
        )
        np.testing.assert_allclose(result.astype(int), expected, atol=1)


def test_crop_boxes_fit_and_have_uniform_area():
    corners, sizes = jax.device_get(jax.jit(lambda: sample_crop_boxes(KEY, 2000, min_area=0.3))())
    assert corners.min() >= 0
    assert (corners + sizes).max() <= 1 + 1e-6
    assert scipy.stats.kstest(sizes.prod(axis=1), scipy.stats.uniform(0.3, 0.7).cdf).pvalue > 0.01
    ratios = sizes[:, 1] / sizes[:, 0]
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.01)


def test_resized_crop_replaces_padded_crop():
    images = np.tile(np.arange(100, 164, dtype=np.uint8).reshape(8, 8, 1), (16, 1, 1, 1))
    augmented = np.asarray(augment_jit(KEY, images, np.eye(16), Augmentation(crop=True, resized_crop=0.2))[0])
    assert augmented.min() >= 100
    assert len({image.tobytes() for image in augmented}) == 16


@pytest.mark.parametrize(("mixup", "cutmix", "blended_fraction"), [(0, 1, 0), (3, 1, 0.5)])
def test_mixed_targets_match_mixed_pixels(mixup, cutmix, blended_fraction):
    """Black and white images alternate, so the mean intensity is the proportion of the white class."""
    labels = np.arange(400) % 2
    images = np.tile(255 * labels.astype(np.uint8).reshape(-1, 1, 1, 1), (1, 12, 16, 1))
    mixed, targets = jax.device_get(
        augment_jit(KEY, images, np.eye(2)[labels], Augmentation(mixup=mixup, cutmix=cutmix))
    )
    np.testing.assert_allclose(targets[:, 1], mixed.mean(axis=(1, 2, 3)) / 255, atol=0.51 / 255)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    is_blended = ~np.isin(mixed, (0, 255)).all(axis=(1, 2, 3))
    assert is_blended.mean() == pytest.approx(blended_fraction, abs=0.06)
    if mixup:
        assert scipy.stats.kstest(targets[is_blended, 0], scipy.stats.beta(3, 3).cdf).pvalue > 0.01
    else:
        masks = (mixed != images)[..., 0]
        np.testing.assert_array_equal(masks, masks.any(2, keepdims=True) & masks.any(1, keepdims=True))
        # Each side s = sqrt(area) is clipped to s - s**2 / 4 on average, which integrates to this.
        assert masks.mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.04)
