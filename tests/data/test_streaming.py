import tracemalloc

import numpy as np
import pytest
from PIL import Image

from ovp_jax.data import Split, load_dataset

IMAGE_SHAPE = (64, 64, 3)
IMAGE_COUNT = 1000


def make_solid_images(count):
    return np.broadcast_to(np.arange(count).astype(np.uint8).reshape(-1, 1, 1, 1), (count, *IMAGE_SHAPE))


def make_npz_writer(save, convert=np.asarray):
    def write_dataset(directory):
        labels = np.arange(IMAGE_COUNT) % 2
        save(
            directory / "x.npz",
            x_train=convert(make_solid_images(IMAGE_COUNT)),
            y_train=labels,
            x_test=make_solid_images(2),
            y_test=[0, 1],
        )
        return directory / "x.npz"

    return write_dataset


def write_class_directories(directory):
    for label in range(2):
        (directory / f"x/{label}").mkdir(parents=True)
        for pixel_value in range(label, 10, 2):
            Image.fromarray(make_solid_images(10)[pixel_value]).save(directory / f"{pixel_value}.bmp")
        for index in range(IMAGE_COUNT // 2):
            (directory / f"x/{label}/{index}.bmp").hardlink_to(directory / f"{(2 * index + label) % 10}.bmp")
    return directory / "x"


@pytest.mark.parametrize(
    "write_dataset",
    [
        make_npz_writer(np.savez),
        make_npz_writer(np.savez_compressed),
        make_npz_writer(np.savez, np.asfortranarray),
        write_class_directories,
    ],
)
def test_peak_memory_is_below_dataset_size(tmp_path, monkeypatch, write_dataset):
    monkeypatch.setattr("ovp_jax.data.sources.npz._CHUNK_BYTES", 2**16)
    monkeypatch.setattr("sys.intern", str)  # pathlib could otherwise resize the interpreter's string table
    source = write_dataset(tmp_path)
    tracemalloc.start()
    try:
        for _ in ("decoded", "cached"):
            data = load_dataset(source)
            data.fingerprint()
            rest, _ = data.train.subset(IMAGE_COUNT * 3 // 4).hold_out(0.2)
            batch = rest.take(np.arange(8).reshape(2, 4))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < data.train.images.nbytes / 4
    np.testing.assert_array_equal(batch[..., 0, 0, 0] % 2, rest.labels[:8].reshape(2, 4))


def test_cached_fingerprint_matches_recomputed_fingerprint():
    subset = load_dataset("sample").train.subset(100)
    assert subset.fingerprint() == Split(subset.images, subset.labels).fingerprint()


def test_corrupt_pixel_anywhere_in_cache_is_repaired(tmp_path):
    source = make_npz_writer(np.savez)(tmp_path)
    expected = load_dataset(source).train.images
    (entry,) = tmp_path.glob("cache/data/*.images")
    with entry.open("r+b") as file:
        file.seek(expected.nbytes // 3)
        file.write(b"corrupt")
    np.testing.assert_array_equal(load_dataset(source).train.images, expected)
