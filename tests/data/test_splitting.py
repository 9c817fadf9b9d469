import shutil

import numpy as np
import pytest
from PIL import Image

from ovp_jax.data import Split, load_dataset

IMAGES = np.random.default_rng(0).integers(256, size=(40, 6, 6, 3), dtype=np.uint8)
LABELS = np.arange(40, dtype=np.int32) % 2


def get_contents(split):
    return {image.tobytes() for image in split.images}


@pytest.fixture
def directory(tmp_path):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (tmp_path / f"noise/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"noise/{label}/{index}.png")
    return tmp_path / "noise"


@pytest.fixture
def load_slices(tmp_path):
    def save_and_load(**slices):
        arrays = {f"x_{name}": IMAGES[rows] for name, rows in slices.items()}
        np.savez(tmp_path / "a.npz", **arrays, **{f"y_{name}": LABELS[rows] for name, rows in slices.items()})
        return load_dataset(tmp_path / "a.npz")

    return save_and_load


def test_split_is_independent_of_file_names(directory):
    expected = load_dataset(directory).fingerprint()
    for index, path in enumerate(list(directory.glob("*/*"))):
        path.rename(path.with_name(f"IMG_{index}.png"))
    assert load_dataset(directory).fingerprint() == expected


def test_split_is_independent_of_image_size(directory):
    original, resized = load_dataset(directory), load_dataset(directory, image_size=4)
    np.testing.assert_array_equal(original.test.get_digests()[:, 0], resized.test.get_digests()[:, 0])


@pytest.mark.parametrize("copy_name", ["{label}/{stem} (1).png", "0/{stem} (1).png"])
def test_duplicates_are_assigned_to_same_split(directory, copy_name):
    for path in list(directory.glob("*/*")):
        shutil.copy(path, directory / copy_name.format(label=path.parent.name, stem=path.stem))
    data = load_dataset(directory)
    assert (len(data.train), len(data.test)) == (64, 16)
    assert not get_contents(data.train) & get_contents(data.test)


def test_hold_out_groups_duplicates_regardless_of_order():
    split = Split(np.concatenate([IMAGES, IMAGES]), np.concatenate([LABELS, LABELS]))
    rest, held_out = split.hold_out(0.25)
    assert (len(rest), len(held_out)) == (60, 20)
    assert not get_contents(rest) & get_contents(held_out)
    assert get_contents(Split(IMAGES[::-1], LABELS[::-1]).hold_out(0.25)[1]) == get_contents(held_out)


def test_overlap_between_named_splits_is_removed(load_slices, caplog):
    data = load_slices(train=slice(0, 30), val=slice(24, 34), test=slice(28, 40))
    for split, expected in (
        (data.train, IMAGES[:24]),
        (data.validation, IMAGES[24:28]),
        (data.test, IMAGES[28:]),
    ):
        np.testing.assert_array_equal(split.images, expected)
    counts = [message.partition(" images")[0] for message in caplog.messages]
    assert counts == ["6 of the 10 val", "2 of the 30 train", "4 of the 28 train"]


def test_validation_split_equal_to_test_split_is_dropped(load_slices):
    assert load_slices(train=slice(0, 30), val=slice(30, 40), test=slice(30, 40)).validation is None


def test_overlap_includes_images_identical_after_cropping(tmp_path):
    wide = np.pad(IMAGES, [(0, 0), (0, 0), (6, 6), (0, 0)])
    edited = wide[:2].copy()
    edited[:, :, 0] = 255
    np.savez(tmp_path / "a.npz", x_train=wide, y_train=LABELS, x_test=edited, y_test=LABELS[:2])
    assert [len(load_dataset(tmp_path / "a.npz", size).train) for size in (None, 6)] == [40, 38]
