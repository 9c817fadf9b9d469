import numpy as np
import pytest

from ovp_jax.data import checks, load_dataset, load_test_split, resize
from ovp_jax.data.sources import npz
from ovp_jax.errors import InputError

RGB_IMAGES = np.random.default_rng(0).integers(256, size=(6, 5, 4, 3), dtype=np.uint8)
GRAY_IMAGES = RGB_IMAGES[..., :1]
LABELS = np.array([0, 1, 2, 2, 1, 0], np.int32)


@pytest.fixture
def load_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_CHUNK_BYTES", 100)  # so that these small arrays span several chunks

    def save_and_load(x=RGB_IMAGES, y=LABELS, image_size=None, **overrides):
        x_test = np.flip(x, axis=min(2, x.ndim - 1))  # flipped, since duplicates are removed from train
        np.savez(
            tmp_path / "data.npz", **{"x_train": x, "y_train": y, "x_test": x_test, "y_test": y} | overrides
        )
        return load_dataset(tmp_path / "data.npz", image_size)

    return save_and_load


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (RGB_IMAGES, RGB_IMAGES),
        (np.asfortranarray(RGB_IMAGES), RGB_IMAGES),
        (RGB_IMAGES.transpose(0, 3, 1, 2), RGB_IMAGES),
        (GRAY_IMAGES[..., 0], GRAY_IMAGES),
        (GRAY_IMAGES.transpose(0, 3, 1, 2), GRAY_IMAGES),
        (RGB_IMAGES.astype(">i8"), RGB_IMAGES),
        (RGB_IMAGES.astype(np.float32), RGB_IMAGES),
        (RGB_IMAGES / 255, RGB_IMAGES),
        (RGB_IMAGES / 255 * 1.0005, RGB_IMAGES),
        (RGB_IMAGES // 16 * 1.0, RGB_IMAGES // 16),
        (RGB_IMAGES * 0.999, RGB_IMAGES),
        ((RGB_IMAGES / 255).astype(np.float16), RGB_IMAGES),
        (GRAY_IMAGES > 99, (GRAY_IMAGES > 99) * np.uint8(255)),
    ],
)
def test_images_convert_to_contiguous_uint8_nhwc(load_arrays, stored, expected):
    images = load_arrays(x=stored).train.images
    np.testing.assert_array_equal(images, expected, strict=True)
    assert images.flags.c_contiguous


@pytest.mark.parametrize(
    "stored", [LABELS.astype(np.uint8), LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS]]
)
def test_labels_convert_to_int32_indices(load_arrays, stored):
    data = load_arrays(y=stored)
    np.testing.assert_array_equal(data.test.labels, LABELS, strict=True)
    assert data.class_names == ("0", "1", "2")


def test_scale_is_inferred_from_entire_array(load_arrays):
    stored = RGB_IMAGES.astype(np.float32)
    stored[0] = 1
    np.testing.assert_array_equal(load_arrays(x=stored, x_test=~RGB_IMAGES).train.images, stored)


def test_validation_arrays_are_optional(load_arrays):
    assert load_arrays().validation is None
    validation = load_arrays(x_val=~RGB_IMAGES[2:4], y_val=LABELS[2:4]).validation
    np.testing.assert_array_equal(validation.images, ~RGB_IMAGES[2:4])
    assert validation.labels.tolist() == [2, 2]


def test_load_test_split_requires_only_test_arrays(tmp_path):
    np.savez(tmp_path / "data.npz", x_test=RGB_IMAGES, y_test=LABELS)
    test, class_names = load_test_split(tmp_path / "data.npz")
    np.testing.assert_array_equal(test.images, RGB_IMAGES)
    assert class_names == ("0", "1", "2")


def test_class_names_are_loaded(load_arrays):
    assert load_arrays(class_names=[b"ant", b"bee", b"cow"]).class_names == ("ant", "bee", "cow")


def test_array_resizing_matches_resize(load_arrays):
    data = load_arrays(x_test=RGB_IMAGES[:, :4], image_size=8)
    np.testing.assert_array_equal(data.train.images[1], resize(RGB_IMAGES[1], 8))
    assert data.test.images.shape == (6, 8, 8, 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": RGB_IMAGES.reshape(6, -1)}, r"x_train has shape \(6, 60\)"),
        ({"x": RGB_IMAGES.reshape(6, -1, 3)}, r"x_train has shape \(6, 20, 3\)"),
        ({"x": RGB_IMAGES[..., :2]}, "C is 1 or 3"),
        ({"x": RGB_IMAGES / 128 - 1}, "standardizing"),
        ({"x": RGB_IMAGES * np.uint16(257)}, "0 to 255"),
        (
            {"x": np.where(RGB_IMAGES.max() == RGB_IMAGES, 1.02, RGB_IMAGES / 255)},
            r"x_train ranges from 0\S* to 1\.02",
        ),
        (
            {"x": np.where(RGB_IMAGES.max() == RGB_IMAGES, 200, RGB_IMAGES / 255)},
            "to 200, and its values fit neither",
        ),
        ({"x": RGB_IMAGES / 50}, "fit neither"),
        ({"x_test": RGB_IMAGES}, "6 of the 6 train images .* are also in its test split"),
        ({"x": RGB_IMAGES * np.nan}, "nan"),
        ({"x_test": RGB_IMAGES[:0]}, "x_test is empty"),
        ({"x_test": GRAY_IMAGES}, "same channel count"),
        ({"x_test": RGB_IMAGES[:, :4]}, "Set image_size"),
        ({"y_test": LABELS[:5]}, "6 images, but y_test has 5 labels"),
        ({"y_test": LABELS + 1}, "no training images: 3"),
        ({"y": LABELS - 1}, "label -1"),
        ({"y": LABELS.astype(np.int64) + 2**32}, "label 4294967296"),
        ({"y": LABELS / 2}, r"label 0\.5"),
        ({"y": np.full((6, 2), 0.5)}, "not one-hot"),
        ({"y": np.ones((6, 2))}, "not one-hot"),
        ({"y": LABELS.astype(str)}, "class_names"),
        ({"y": LABELS.astype(object)}, "Python objects"),
        ({"x_val": RGB_IMAGES}, "lacks y_val"),
        ({"class_names": ["ant", "bee"]}, "each of 3 labels"),
    ],
)
def test_invalid_arrays_are_rejected(load_arrays, arrays, message):
    with pytest.raises(InputError, match=message):
        load_arrays(**arrays)


def test_missing_arrays_are_reported(tmp_path):
    np.savez(tmp_path / "data.npz", X_train=RGB_IMAGES, y_train=LABELS)
    with pytest.raises(InputError, match="lacks x_train, x_test, y_test; it has X_train, y_train"):
        load_dataset(tmp_path / "data.npz")


def test_non_npz_file_is_rejected(tmp_path):
    (tmp_path / "data.npy").write_text("path,label")
    with pytest.raises(InputError, match=r"data\.npy as an \.npz"):
        load_dataset(tmp_path / "data.npy")


@pytest.mark.parametrize(("limit", "image_size"), [(100, None), (10_000, 100)])
def test_dataset_above_size_limit_is_rejected(load_arrays, monkeypatch, limit, image_size):
    monkeypatch.setattr(checks, "MAX_DATASET_BYTES", limit)
    with pytest.raises(InputError, match="GiB"):
        load_arrays(image_size=image_size)
