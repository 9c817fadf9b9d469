import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from ovp_jax.data import load_dataset
from ovp_jax.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(10, 32, 32), dtype=np.uint8)


@pytest.fixture
def load_named_dataset(tmp_path, monkeypatch):
    """Returns a function that loads a dataset by name, with a cache limit of three entries."""
    monkeypatch.setenv("OVP_DATA_CACHE_GIB", str(3.5 * IMAGES.nbytes / 2**30))

    def load_by_name(name):
        path = tmp_path / f"{name}.npz"
        if not path.exists():
            np.savez(path, x_train=IMAGES[2:], y_train=[0, 1] * 4, x_test=IMAGES[:2], y_test=[0, 1])
        for entry in tmp_path.glob("cache/data/*.images"):  # file timestamps have a coarse resolution
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        return load_dataset(path)

    return load_by_name


def list_cache_entries(tmp_path, pattern="*.images"):
    return "".join(sorted(path.name[0] for path in (tmp_path / "cache/data").glob(pattern)))


def test_least_recently_used_entries_are_evicted(load_named_dataset, tmp_path):
    _, evicted, *_ = [load_named_dataset(name) for name in "abcade"]
    assert list_cache_entries(tmp_path) == "ade"
    assert set(list_cache_entries(tmp_path, "*")) == set("ade")
    np.testing.assert_array_equal(evicted.train.images[..., 0], IMAGES[2:])


def test_two_newest_entries_may_exceed_limit(load_named_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("OVP_DATA_CACHE_GIB", "0")
    for name in "abc":
        load_named_dataset(name)
    assert list_cache_entries(tmp_path) == "bc"


def test_edited_source_keeps_one_entry(load_named_dataset, tmp_path):
    for _ in range(18):
        load_named_dataset("a")
        (tmp_path / "a.npz").unlink()
    assert list_cache_entries(tmp_path) == "a"


def test_entries_are_evicted_when_disk_is_full(load_named_dataset, tmp_path, monkeypatch):
    load_named_dataset("a")
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: SimpleNamespace(free=0 if "a" in list_cache_entries(tmp_path) else 2**30),
    )
    load_named_dataset("b")
    assert list_cache_entries(tmp_path) == "b"


def test_orphaned_temporary_files_are_removed(load_named_dataset, tmp_path):
    load_named_dataset("a")
    orphaned, in_progress = (tmp_path / f"cache/data/.1.{name}-{'0' * 16}.images" for name in "xy")
    unrelated = tmp_path / "cache/data/notes.images"
    for path in (orphaned, in_progress, unrelated):
        path.write_bytes(b"partial")
    with FileLock(in_progress.with_name(f"y-{'0' * 16}.lock")):
        load_named_dataset("b")
    assert [path.exists() for path in (orphaned, in_progress, unrelated)] == [False, True, True]


@pytest.mark.parametrize("limit", ["10G", "-1", "nan"])
def test_invalid_limit_is_rejected(load_named_dataset, monkeypatch, limit):
    monkeypatch.setenv("OVP_DATA_CACHE_GIB", limit)
    with pytest.raises(InputError, match=f"OVP_DATA_CACHE_GIB .* '{limit}'"):
        load_named_dataset("a")
