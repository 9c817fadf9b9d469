import numpy as np
import pytest
from PIL import Image

from ovp_jax.data import find_images, load_dataset, read_batch, read_image, resize
from ovp_jax.errors import InputError


def save_random_image(path, size, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    low_resolution = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
    Image.fromarray(low_resolution).resize(size).save(path)
    return path


def test_read_batch_matches_load_dataset(tmp_path):
    root = tmp_path / "photos"
    for index in range(24):  # only the large files use the thread pool
        name = f"{'train' if index < 20 else 'test'}/{index % 2}/{index}.{'jpg' if index % 4 else 'png'}"
        save_random_image(root / name, (600, 400) if index % 3 else (20, 30), seed=index)
    paths = find_images([root / "train"])
    batch = read_batch(paths, (16, 16, 3), resize=True)
    np.testing.assert_array_equal(batch, load_dataset(root, 16).train.images, strict=True)
    np.testing.assert_array_equal(batch, [read_image(path, size=16) for path in paths])


def test_reduced_scale_jpeg_decoding_approximates_full_scale(tmp_path):
    path = save_random_image(tmp_path / "photo.jpg", (896, 704))  # a multiple of the JPEG block size
    difference = read_image(path, size=32).astype(int) - resize(read_image(path), 32)
    assert 0 < np.abs(difference).mean() < 2


@pytest.mark.parametrize("expected", [[[76], [90]], [[255, 0, 0], [90, 90, 90]]])
def test_read_batch_converts_channels(tmp_path, expected):
    Image.new("RGB", (3, 2), "red").save(tmp_path / "a.png")
    Image.new("L", (3, 2), 90).save(tmp_path / "b.png")
    images = read_batch(find_images([tmp_path]), (2, 3, len(expected[0])), resize=False)
    assert images[:, 0, 0].tolist() == expected


def test_read_batch_reports_all_invalid_files(tmp_path):
    truncated_path = save_random_image(tmp_path / "truncated.png", (400, 400))
    truncated_path.write_bytes(truncated_path.read_bytes()[:20_000])
    paths = [
        truncated_path,
        save_random_image(tmp_path / "valid.png", (4, 4)),
        save_random_image(tmp_path / "wide.png", (5, 4)),
    ]
    expected = r"truncated.png: .*\n.*wide.png: the image size is 4x5.*4x4 \(HxW\)\n.*missing.png: No such"
    with pytest.raises(InputError, match=expected):
        read_batch([*paths, tmp_path / "missing.png"], (4, 4, 3), resize=False)


def test_find_images_sorts_and_deduplicates(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    names = ["a.png", "in/b.HEIC", "in/deep/c.JPG"]
    for name in (*names, "in/._b.HEIC", "in/Thumbs.db", "in/notes.txt"):
        (tmp_path / name).touch()
    image_paths = find_images([str(tmp_path / "in"), tmp_path / "a.png", tmp_path / "in/b.HEIC"])
    assert image_paths == [tmp_path / name for name in names]


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "No such file or directory: .*missing"), ("", "no images")]
)
def test_find_images_raises_without_images(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        find_images([tmp_path / name])
