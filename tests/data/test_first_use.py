import pytest

from ovp_jax import load_model
from ovp_jax._cli import train


def test_train_command_downloads_dataset_and_saves_model(serve_dataset, tmp_path, monkeypatch):
    expected = serve_dataset("cifar10")
    monkeypatch.chdir(tmp_path)
    train.main(["--config", "vgg11_tqrd", "--epochs", "1", "--width", "0.0625"])
    (run_directory,) = (tmp_path / "runs").iterdir()
    model = load_model(run_directory)
    assert model.class_names == expected.class_names
    assert model.spec.preparation.mean == pytest.approx(expected.train.images.mean((0, 1, 2)))
    assert model(expected.test.images).shape == (len(expected.test), 10)
