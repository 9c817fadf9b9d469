import errno
import os
import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ovp_jax.data import checks, load_dataset, load_test_split, store
from ovp_jax.data.sources import manifest
from ovp_jax.errors import InputError


def save_solid_image(path, color, size=(4, 6), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, color).save(path)


def get_pixel_values(split):
    return split.images[:, 0, 0, 0].tolist()


@pytest.fixture
def root(tmp_path):
    names = ["train/cat/a.bmp", "train/cat/b.PNG", "train/dog/a.JPG", "test/cat/a.png", "test/dog/a.png"]
    for index, name in enumerate(names, start=1):
        save_solid_image(tmp_path / "pets" / name, 10 * index)
    return tmp_path / "pets"


def test_images_keep_size_and_use_directory_as_label(root):
    dataset = load_dataset(root)
    assert dataset.class_names == ("cat", "dog")
    assert dataset.train.images.shape == (3, 6, 4, 1)
    assert (get_pixel_values(dataset.train), dataset.train.labels.tolist()) == ([10, 20, 30], [0, 0, 1])
    assert (get_pixel_values(dataset.test), dataset.test.labels.tolist()) == ([40, 50], [0, 1])
    assert dataset.test.images.flags.c_contiguous
    assert dataset.test.labels.dtype == np.int32


def test_single_rgb_image_converts_dataset_to_rgb(root):
    save_solid_image(root / "test/cat/a.png", (1, 2, 3), mode="RGB")
    dataset = load_dataset(root)
    assert dataset.train.images[0, 0, 0].tolist() == [10, 10, 10]
    assert dataset.test.images[:, 0, 0].tolist() == [[1, 2, 3], [50, 50, 50]]


def test_nested_and_symlinked_directories_are_read(root, tmp_path):
    save_solid_image(tmp_path / "elsewhere/deeper/a.png", 60)
    (root / "train/dog/more").symlink_to(tmp_path / "elsewhere")
    train = load_dataset(root).train
    assert (get_pixel_values(train), train.labels.tolist()) == ([10, 20, 30, 60], [0, 0, 1, 1])


def test_system_files_are_ignored_and_unused_files_are_reported(root, caplog):
    for name in (
        ".DS_Store",
        "train/.DS_Store",
        "train/cat/._b.PNG",
        "test/dog/Thumbs.db",
        "train/cat/notes.TXT",
    ):
        (root / name).write_text("not an image")
    save_solid_image(root / "train/.ipynb_checkpoints/a.png", 0)
    save_solid_image(root / "spare/cat/a.png", 0)
    dataset = load_dataset(root)
    assert (len(dataset.train), len(dataset.test), dataset.class_names) == (3, 2, ("cat", "dog"))
    assert caplog.messages == [f"Not used in {root}: spare/, train/cat/notes.TXT"]


def test_class_without_test_images_does_not_shift_labels(root):
    shutil.rmtree(root / "test/cat")
    assert load_dataset(root).test.labels.tolist() == [1]


@pytest.mark.parametrize(
    ("invalidate_layout", "message"),
    [
        (lambda root: shutil.rmtree(root / "train"), "no train split, only test"),
        (lambda root: (root / "test").rename(root / "bus"), "train/, which names a split, and bus/"),
        (
            lambda root: [save_solid_image(root / name / "cat/a.png", 0) for name in ("val", "Valid")],
            "both Valid/ and val/",
        ),
        (lambda root: save_solid_image(root / "val/eel/a.png", 0), "val images but no training images: eel"),
        (lambda root: [shutil.rmtree(path) for path in root.glob("test/*")], "test has no images"),
        (lambda root: [shutil.rmtree(path) for path in root.glob("*/dog")], "one class"),
        (lambda root: (root / "test/dog").rename(root / "test/Dog"), "no training images: Dog"),
        (lambda root: (root / "train/eel").mkdir(), "no images: train/eel"),
        (
            lambda root: save_solid_image(root / "train/unlabelled.png", 0),
            "not in a class directory: train/unlabelled.png",
        ),
        (lambda root: (root / "train/cat/c.png").symlink_to("missing"), "train/cat/c.png: No such file"),
        (lambda root: [save_solid_image(path, 255) for path in root.glob("train/*/*")], "blank"),
    ],
)
def test_invalid_layout_is_rejected(root, invalidate_layout, message):
    invalidate_layout(root)
    with pytest.raises(InputError, match=message):
        load_dataset(root)


def test_unreadable_files_are_reported_in_one_error(root):
    os.truncate(root / "train/cat/a.bmp", (root / "train/cat/a.bmp").stat().st_size - 8)
    (root / "train/dog/empty.jpg").touch()
    (root / "test/dog/phone.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(InputError, match=r"(?s)a\.bmp.*truncated.*empty\.jpg.*phone\.heic: unreadable HEIC"):
        load_dataset(root)


def test_mixed_sizes_require_image_size(root):
    save_solid_image(root / "test/dog/a.png", 50, size=(9, 7))
    with pytest.raises(InputError, match=r"a\.bmp is 6x4 and .*a\.png is 7x9.*image_size"):
        load_dataset(root)
    for size in (5, 3):
        test = load_dataset(root, image_size=size).test
        assert (test.images.shape, get_pixel_values(test)) == ((2, size, size, 1), [40, 50])


def test_size_limit_is_checked_after_first_image(root, monkeypatch):
    monkeypatch.setattr(checks, "MAX_DATASET_BYTES", 5 * 4 * 6 - 1)
    save_solid_image(root / "train/cat/b.PNG", 0, size=(1, 1))  # raises a different error if decoded
    with pytest.raises(InputError, match="GiB"):
        load_dataset(root)


def test_directory_is_decoded_once(root, monkeypatch):
    first = load_dataset(root)
    monkeypatch.delattr(manifest, "decode_image")
    assert load_dataset(str(root)).fingerprint() == first.fingerprint()


def overwrite_preserving_size_and_mtime(root):
    path = root / "train/cat/a.bmp"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # file timestamps have a coarse resolution
        save_solid_image(path, 99)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("modify", "expected"),
    [
        (overwrite_preserving_size_and_mtime, [99, 20, 30]),
        (lambda root: save_solid_image(root / "train/dog/b.png", 99), [10, 20, 30, 99]),
        (lambda root: (root / "train/cat/a.bmp").unlink(), [20, 30]),
        (lambda root: (root / "train/cat/a.bmp").rename(root / "train/dog/b.bmp"), [20, 30, 10]),
    ],
)
def test_modified_directory_invalidates_cache(root, tmp_path, modify, expected):
    load_dataset(root)
    modify(root)
    assert get_pixel_values(load_dataset(root).train) == expected
    assert len(list(tmp_path.glob("cache/data/*.images"))) == 1


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-9],
        lambda content: content[:-1] + b"\xff",
        lambda content: content.replace(b"cat", b"bat"),
        lambda content: content.replace(b"test", b"best"),
        lambda content: b"\xff" + content[1:],
        lambda content: content[5:],
    ],
)
def test_corrupt_cache_entry_is_replaced(root, tmp_path, monkeypatch, corrupt):
    fingerprint = load_dataset(root).fingerprint()
    (entry,) = tmp_path.glob("cache/data/*.images")
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert load_dataset(root).fingerprint() == fingerprint
    monkeypatch.delattr(manifest, "decode_image")
    assert load_dataset(root).fingerprint() == fingerprint


def test_unwritable_cache_logs_warning(root, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert get_pixel_values(load_dataset(root).test) == [40, 50]
    assert "OVP_CACHE_DIR" in caplog.text


def test_uncached_dataset_leaves_no_temporary_file(root, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    assert get_pixel_values(load_dataset(root).train) == [10, 20, 30]
    assert not list((tmp_path / "scratch").iterdir())


def test_insufficient_disk_space_raises_before_writing(root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InputError, match=r"free\. Free disk space, set OVP_CACHE_DIR"):
        load_dataset(root)


def test_full_disk_raises_and_removes_partial_entry(root, tmp_path, monkeypatch):
    def write_until_disk_full(file, *_):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "write_store", write_until_disk_full)
    with pytest.raises(InputError, match=r"No space left on device\. Set OVP_CACHE_DIR"):
        load_dataset(root)
    assert not list(tmp_path.glob("cache/data/*.images"))


def test_temporary_file_of_killed_process_is_removed(root, tmp_path):
    load_dataset(root)
    (entry,) = tmp_path.glob("cache/data/*.images")
    entry.rename(entry.with_name(f".1.{entry.name}"))
    load_dataset(root)
    assert list(tmp_path.glob("cache/data/*.images")) == [entry]


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_validation_directory_is_separate_split(root, name):
    save_solid_image(root / name / "dog/a.png", 60)
    (root / "train").rename(root / "Train")
    dataset = load_dataset(root)
    assert (
        get_pixel_values(dataset.train),
        get_pixel_values(dataset.validation),
        get_pixel_values(dataset.test),
    ) == ([10, 20, 30], [60], [40, 50])
    assert dataset.validation.labels.tolist() == [1]


def test_missing_test_directory_falls_back_to_validation(root, caplog):
    (root / "test").rename(root / "val")
    dataset = load_dataset(root)
    assert (get_pixel_values(dataset.test), dataset.validation) == ([40, 50], None)
    assert caplog.messages == [f"{root} has no test split; testing on its validation split."]


def test_class_names_are_unicode_normalized(root):
    (root / "train/cat").rename(root / "train/caf\u00e9 猫")
    (root / "test/cat").rename(root / "test/cafe\u0301 猫")
    dataset = load_dataset(root)
    assert (dataset.class_names, dataset.test.labels.tolist()) == (("caf\u00e9 猫", "dog"), [0, 1])


@pytest.fixture
def unsplit_root(tmp_path):
    for index in range(32):
        save_solid_image(
            tmp_path / "unsplit" / ("cat" if index < 20 else "dog" if index < 30 else "eel") / f"{index}.png",
            index,
        )
    return tmp_path / "unsplit"


def test_automatic_split_is_independent_of_train_directory(unsplit_root, tmp_path):
    (unsplit_root / "LICENSE").touch()
    dataset = load_dataset(unsplit_root)
    assert dataset.test.labels.tolist() == [0, 0, 0, 0, 1, 1, 2]
    assert sorted(get_pixel_values(dataset.train) + get_pixel_values(dataset.test)) == list(range(32))
    legacy_test = load_dataset(unsplit_root, legacy=True).test
    assert get_pixel_values(legacy_test) == [0, 18, 6, 8, 21, 26, 30]  # from release 0.3.1
    # Pinned, since stored runs resume only on the same split.
    assert get_pixel_values(dataset.test) == [5, 16, 2, 9, 25, 26, 31]
    shutil.copytree(unsplit_root, tmp_path / "nested/train", ignore=shutil.ignore_patterns("LICENSE"))
    assert load_dataset(tmp_path / "nested").fingerprint() == dataset.fingerprint()


def test_added_file_reassigns_at_most_one_other_image(unsplit_root):
    before = set(get_pixel_values(load_dataset(unsplit_root).test))
    for pixel_value in range(100, 110):
        save_solid_image(unsplit_root / f"cat/{pixel_value}.png", pixel_value)
        after = set(get_pixel_values(load_dataset(unsplit_root).test))
        assert len((before ^ after) - {pixel_value}) <= 1
        before = after


def test_single_image_per_class_is_rejected(root):
    with pytest.raises(InputError, match="test split is empty"):
        load_dataset(root / "test")


@pytest.mark.parametrize(
    ("last_size", "sizes", "shape"),
    [
        ((4, 6), {"max_size": 6}, (6, 4)),
        ((4, 6), {"max_size": 5}, (5, 5)),
        ((4, 5), {"max_size": 8}, (8, 8)),
        ((4, 6), {"max_size": 8, "image_size": 3}, (3, 3)),
    ],
)
def test_max_size_resizes_large_or_mixed_images(root, last_size, sizes, shape):
    save_solid_image(root / "test/dog/a.png", 50, last_size)
    for dataset in (load_dataset(root, **sizes), load_dataset(root, **sizes)):  # decoded, then cached
        assert dataset.train.image_shape == (*shape, 1)
        assert get_pixel_values(dataset.train) + get_pixel_values(dataset.test) == [10, 20, 30, 40, 50]


def test_load_test_split_does_not_require_training_images(root):
    shutil.rmtree(root / "test/cat")
    (root / "train/cat/a.bmp").write_text("corrupt")
    test, class_names = load_test_split(root, 3, whole=True, channels=3)
    assert (get_pixel_values(test), test.labels.tolist(), class_names) == ([50], [1], ("cat", "dog"))
    assert test.image_shape == (3, 3, 3)
    shutil.rmtree(root / "train")
    test, class_names = load_test_split(root)
    assert (get_pixel_values(test), class_names) == ([50], ("dog",))


def test_load_test_split_returns_held_out_or_all_images(unsplit_root):
    assert load_test_split(unsplit_root)[0].fingerprint() == load_dataset(unsplit_root).test.fingerprint()
    assert sorted(get_pixel_values(load_test_split(unsplit_root, whole=True)[0])) == list(range(32))


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [("Training", "Testing"), ("seg_train", "seg_test"), ("train", "testset"), ("TrainingData", "eval")],
)
def test_common_split_directory_names(root, train_name, test_name):
    expected = load_dataset(root).fingerprint()
    (root / "train").rename(root / train_name)
    (root / "test").rename(root / test_name)
    assert load_dataset(root).fingerprint() == expected


def test_exact_split_name_takes_precedence(root, caplog):
    save_solid_image(root / "train_old/cat/a.png", 60)
    assert get_pixel_values(load_dataset(root).train) == [10, 20, 30]
    assert "train_old/" in caplog.text


def test_class_names_that_contain_split_names(unsplit_root):
    (unsplit_root / "cat").rename(unsplit_root / "bullet_train")
    (unsplit_root / "dog").rename(unsplit_root / "test_tube")
    assert load_dataset(unsplit_root).class_names == ("bullet_train", "eel", "test_tube")


@pytest.mark.parametrize("name", ["test1/0.png", "eval/plots/loss.png", "evaluation/results.png"])
def test_sibling_of_splits_without_classes_is_unused(root, name, caplog):
    expected = load_dataset(root).fingerprint()
    (root / "test").rename(root / "val")
    save_solid_image(root / name, 99)
    assert load_dataset(root).fingerprint() == expected
    assert f"Not used in {root}: {name.partition('/')[0]}/" in caplog.text


def test_split_synonym_with_known_classes_is_used(root):
    save_solid_image(root / "dev/cat/a.png", 99)
    assert get_pixel_values(load_dataset(root).validation) == [99]


def test_single_split_synonym_with_image_siblings_is_rejected(root):
    (root / "train").rename(root / "Training")
    (root / "test/cat").rename(root / "Unlabelled")
    shutil.rmtree(root / "test")
    with pytest.raises(InputError, match="Training/, which names a split, and Unlabelled/"):
        load_dataset(root)
    assert load_dataset(root, legacy=True).class_names == ("Training", "Unlabelled")


def test_classes_with_split_words_and_subdirectories(unsplit_root):
    for index, name in enumerate(["bullet_train", "test_tube"]):
        save_solid_image(unsplit_root / name / "images/a.png", 100 + index)
    assert load_dataset(unsplit_root).class_names == ("bullet_train", "cat", "dog", "eel", "test_tube")
    for index, name in enumerate(["bullet_train", "test_tube"]):
        save_solid_image(unsplit_root / name / "drawings/a.png", 110 + index)
    with pytest.raises(InputError, match="same subdirectories"):
        load_dataset(unsplit_root)


def test_unreadable_sibling_of_splits_is_unused(root, monkeypatch):
    (root / "lost+found").mkdir()
    scandir = os.scandir

    def deny_access(path):  # file modes do not restrict the root user
        if str(path).endswith("lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    assert load_dataset(root).class_names == ("cat", "dog")


def test_directories_with_same_subdirectories_are_rejected(root):
    (root / "train").rename(root / "Entrenamiento")
    (root / "test").rename(root / "Prueba")
    with pytest.raises(InputError, match=r"Entrenamiento, Prueba .* same subdirectories \(cat, dog\)"):
        load_dataset(root)


def test_single_shared_subdirectory_is_accepted(tmp_path):
    for index in range(4):
        save_solid_image(tmp_path / f"nested/{index % 2}/images/{index}.png", index)
    assert load_dataset(tmp_path / "nested").class_names == ("0", "1")


def test_hidden_class_directory_is_rejected(root, unsplit_root):
    for source, class_directory in ((root, root / "train/.22"), (unsplit_root, unsplit_root / ".22")):
        save_solid_image(class_directory / "a.png", 99)
        with pytest.raises(InputError, match=r"hidden directories that contain images: \.22/"):
            load_dataset(source)


def test_run_and_study_directories_are_not_classes(unsplit_root):
    expected = load_dataset(unsplit_root).fingerprint()
    for name in ("runs/first/config.toml", "runs/first/.lock", "out/config.toml", "out/metrics.jsonl"):
        (unsplit_root / name).parent.mkdir(parents=True, exist_ok=True)
        (unsplit_root / name).touch()
    for name in ("runs/first/curves.png", "out/curves.png", "study/runs/arm/curves.png"):
        save_solid_image(unsplit_root / name, 0)
    (unsplit_root / "study/study.json").touch()
    (unsplit_root / "runs/interrupted").mkdir()
    assert load_dataset(unsplit_root).fingerprint() == expected
    (unsplit_root / "runs").rename(unsplit_root / "old")
    (unsplit_root / "dog").rename(unsplit_root / "runs")
    assert load_dataset(unsplit_root).class_names == ("cat", "eel", "runs")
