"""Fuzz tests: corrupt files load or raise InputError. OVP_FUZZ_TRIALS sets the trial count per format."""

import io
import os
import zipfile

import numpy as np
import pytest
from PIL import Image

from ovp_jax.data import load_dataset, read_batch
from ovp_jax.errors import InputError

TRIAL_COUNT = int(os.environ.get("OVP_FUZZ_TRIALS", 100))
IMAGES = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 0, 1])
ARRAYS = {"x_train": IMAGES, "y_train": LABELS, "x_test": ~IMAGES / 255, "y_test": np.eye(2)[LABELS]}
ARRAYS["class_names"] = np.array(["cat", "dog"])

pytestmark = pytest.mark.filterwarnings("ignore")  # Pillow and NumPy warn about some corrupt files


def corrupt_bytes(content, rng):
    start = rng.integers(len(content))
    end = start + rng.integers(1, 9)
    match rng.integers(5):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + content[end:]
        case 2:
            return content[:start] + rng.bytes(end - start) + content[end:]
        case 3:
            return content[:start] + bytes([rng.choice(list(b"0159-,;()'\"\n\0"))]) + content[start + 1 :]
    return content[:start] + bytes([content[start] ^ 1 << rng.integers(8)]) + content[start + 1 :]


def save_to_bytes(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def check_dataset(path):
    data = load_dataset(path)
    for split in (data.train, data.test):
        assert split.images.shape == (len(split), *data.train.image_shape)
        assert split.images.dtype == np.uint8
        assert 0 <= split.labels.min() <= split.labels.max() < len(data.class_names)


def load_corrupt_archive(directory, rng):
    save = rng.choice([np.savez, np.savez_compressed])
    (directory / "x.npz").write_bytes(corrupt_bytes(save_to_bytes(lambda file: save(file, **ARRAYS)), rng))
    check_dataset(directory / "x.npz")


def load_corrupt_archive_member(directory, rng):
    """Corrupts one array before archiving, since the ZIP checksums would otherwise detect most corruption."""
    members = {name: save_to_bytes(lambda file, a=array: np.save(file, a)) for name, array in ARRAYS.items()}
    corrupt_name = rng.choice(list(members))
    with zipfile.ZipFile(directory / "x.npz", "w") as file:
        for name, content in members.items():
            file.writestr(f"{name}.npy", corrupt_bytes(content, rng) if name == corrupt_name else content)
    check_dataset(directory / "x.npz")


def load_corrupt_table(directory, rng):
    text = "path,label,split\n0.png,cat,train\n1.png,dog,train\n2.png,cat,train\n3.png,dog,test\n"
    for index, pixels in enumerate(IMAGES):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    (directory / "x.csv").write_bytes(corrupt_bytes(text.encode(), rng))
    check_dataset(directory / "x.csv")


def load_corrupt_image(directory, rng):
    image_format = rng.choice(["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF"])
    (directory / "x").write_bytes(
        corrupt_bytes(save_to_bytes(lambda file: Image.fromarray(IMAGES[0]).save(file, image_format)), rng)
    )
    assert read_batch([directory / "x"], (4, 4, 3), resize=True).shape == (1, 4, 4, 3)


@pytest.mark.parametrize(
    "run_trial", [load_corrupt_archive, load_corrupt_archive_member, load_corrupt_table, load_corrupt_image]
)
def test_corrupt_input_loads_or_raises_input_error(tmp_path, monkeypatch, run_trial):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**5)  # a corrupt header can declare a huge image
    rejected_count = 0
    for seed in range(TRIAL_COUNT):
        try:
            run_trial(tmp_path, np.random.default_rng(seed))
        except InputError:
            rejected_count += 1
    print(f"{run_trial.__name__}: {rejected_count} of {TRIAL_COUNT} rejected")
    assert 0 < rejected_count < TRIAL_COUNT
