from pathlib import Path

import numpy as np
import pytest

from ovp_jax.data import load_dataset
from ovp_jax.data.loading import SAMPLE_PATH
from ovp_jax.errors import InputError


def test_sample_size_class_balance_and_license():
    sample = load_dataset("sample")
    assert sample.train.images.shape[1:] == (28, 28, 1)
    assert np.bincount(sample.train.labels).tolist() == [579] * 10
    assert np.bincount(sample.test.labels).tolist() == [100] * 10
    assert sample.class_names[9] == "Ankle boot"
    assert sum(path.stat().st_size for path in SAMPLE_PATH.parent.iterdir()) <= 3_000_000
    assert "Zalando" in SAMPLE_PATH.with_name("LICENSE").read_text()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("photos/flowrs", "Did you mean 'photos/flowers'"),
        ("./fotos/flowers", "Did you mean 'photos/flowers'"),
        (Path("photo"), "Did you mean 'photos'"),
        ("digit.npz", "Did you mean 'digits.npz'"),
        ("photos/xyz", "does not exist. Pass an image directory"),
        ("", "empty"),
    ],
)
def test_missing_path_suggests_closest_match(tmp_path, monkeypatch, source, message):
    (tmp_path / "photos/flowers").mkdir(parents=True)
    (tmp_path / "digits.npz").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load_dataset(source)


def test_builtin_name_takes_precedence_over_directory(tmp_path, monkeypatch, caplog):
    (tmp_path / "sample/train").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert len(load_dataset("sample").test) == 1000
    assert "./sample" in caplog.text
    with pytest.raises(InputError, match="train has no images"):
        load_dataset("./sample")


@pytest.mark.parametrize("size", [0, 5000, (0, 8), (8, 5000), (8, 8, 3), "8x8"])
def test_out_of_range_image_size_is_rejected(size):
    with pytest.raises(InputError, match="image_size must be"):
        load_dataset("sample", size)
