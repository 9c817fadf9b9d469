import http.server
import io
import shutil
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core.download import downloader, extractor
from urllib3.util import connection

from ovp_jax.data import load_dataset, load_test_split
from ovp_jax.data.sources.tfds import downloads, patches
from ovp_jax.data.sources.tfds.records import write_records
from ovp_jax.errors import InputError


def get_sorted_examples(split):
    """Returns the (image bytes, label) pairs, sorted because TFDS shuffles during preparation."""
    return sorted(zip((image.tobytes() for image in split.images), split.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    "name", ["cifar10", "cifar100", "emnist/balanced", "emnist/letters", "fashion_mnist", "mnist"]
)
def test_official_builder_loads_served_dataset(serve_dataset, name):
    served = serve_dataset(name)
    loaded = load_dataset(name)
    assert loaded.class_names == served.class_names
    for split, expected in ((loaded.train, served.train), (loaded.test, served.test)):
        assert split.images.shape == expected.images.shape
        assert split.images.flags.c_contiguous
        assert (split.images.dtype, split.labels.dtype) == (np.uint8, np.int32)
        assert get_sorted_examples(split) == get_sorted_examples(expected)


def test_cached_load_does_not_import_tfds(serve_dataset):
    serve_dataset("cifar10")
    fingerprint = load_dataset("cifar10").fingerprint()
    program = (
        "import sys; sys.modules['tensorflow_datasets'] = None; from ovp_jax.data import load_dataset; "
        "print(load_dataset('cifar10').fingerprint())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == fingerprint


def test_tfds_patches_are_reverted(serve_dataset):
    def get_patch_targets():
        encoder = tfds.core.features.image_feature._ImageEncoder
        return [
            id(extractor.tf),
            downloader._open_url,
            downloader.MAX_RETRIES,
            encoder._encode_image,
            connection.create_connection,
            downloader._Downloader._sync_download,
        ]

    before = get_patch_targets()
    serve_dataset("cifar10")
    load_dataset("cifar10")
    with pytest.raises(InputError, match="404"):
        load_dataset("cifar100")
    assert get_patch_targets() == before


@pytest.fixture(autouse=True)
def short_retry_delay(monkeypatch):
    monkeypatch.setattr(downloads, "FIRST_RETRY_DELAY_SECONDS", 0.001)


def test_download_retries_transient_failures(serve_dataset, monkeypatch):
    failures = iter([503, 429, "disconnect", "truncate", "redirect", "redirect", "redirect"])
    send_file = http.server.SimpleHTTPRequestHandler.do_GET

    def handle_request(handler):
        match next(failures, None):
            case None:
                send_file(handler)
            case int(status_code):
                handler.send_error(status_code)
            case "truncate":
                handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 1000\r\n\r\npartial")
            case "redirect":
                time.sleep(0.4)  # together longer than the connection timeout
                handler.send_response(302)
                handler.send_header("Location", handler.path)
                handler.end_headers()

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", handle_request)
    monkeypatch.setattr(downloads, "CONNECT_TIMEOUT_SECONDS", 1)
    served = serve_dataset("cifar10")
    assert get_sorted_examples(load_dataset("cifar10").test) == get_sorted_examples(served.test)
    assert next(failures, None) is None


@pytest.mark.parametrize(("status_code", "request_count"), [(503, downloads.MAX_ATTEMPTS), (404, 1)])
def test_download_retries_are_bounded(serve_dataset, monkeypatch, status_code, request_count):
    paths = []

    def handle_request(handler):
        paths.append(handler.path)
        handler.send_error(status_code)

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", handle_request)
    with pytest.raises(InputError, match=f"HTTP status {status_code}"):
        load_dataset("cifar10")
    assert len(paths) == request_count


def test_hanging_dns_lookup_fails_without_retry(serve_dataset, monkeypatch, caplog):
    finished = threading.Event()
    monkeypatch.setattr(downloads, "CONNECT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: finished.wait(60) and [])
    with pytest.raises(InputError, match="ConnectTimeout"):
        load_dataset("cifar10")
    finished.set()
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize(("is_listening", "retry_count"), [(False, 2), (True, downloads.MAX_ATTEMPTS - 1)])
def test_offline_error_lists_alternatives(
    redirect_downloads, monkeypatch, tmp_path, caplog, is_listening, retry_count
):
    monkeypatch.setattr(downloads, "READ_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        redirect_downloads(server_socket.getsockname()[1])
        with pytest.raises(InputError, match=r"the connection to .* failed") as error:
            load_dataset("cifar10")
    assert caplog.text.count("Retrying") == retry_count
    for expected_text in (
        "set data to 'sample'",
        "directory",
        ".npz",
        "cifar-10-binary.tar.gz",
        f"{tmp_path}/tfds/downloads/manual",
    ):
        assert expected_text in str(error.value)


def test_manual_downloads_are_verified_and_used(serve_dataset, tmp_path):
    served = serve_dataset("cifar10")
    manual_directory = tmp_path / "tfds/downloads/manual"
    manual_directory.mkdir(parents=True)
    archive = (tmp_path / "served/cifar-10-binary.tar.gz").rename(manual_directory / "cifar-10-binary.tar.gz")
    content = archive.read_bytes()
    archive.write_bytes(content[:-1])
    with pytest.raises(InputError, match=f"{archive}.*checksum"):
        load_dataset("cifar10")
    archive.write_bytes(content)
    assert get_sorted_examples(load_dataset("cifar10").test) == get_sorted_examples(served.test)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar-10", "Did you mean 'cifar10'"),
        ("CIFAR10", "Did you mean 'cifar10'"),
        ("svhn_croped", "Did you mean 'svhn_cropped'"),
        ("emnist/balnced", "Did you mean 'emnist/balanced'"),
        ("smaple", "Did you mean 'sample'"),
        ("zzzzzz", "Pass an image directory"),
        ("cifar10:1.0.0", "prepares only cifar10:3"),
    ],
)
def test_invalid_name_raises_single_line_error(name, message):
    with pytest.raises(InputError, match=message) as error:
        load_dataset(name)
    assert "\n" not in str(error.value)


def test_missing_tensorflow_error_suggests_tfds_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(InputError, match=r"ovp-jax\[tfds\]"):
        load_dataset("svhn_cropped")


def encode_png(red, width, green):
    buffer = io.BytesIO()
    Image.new("RGB", (width, 6), (red, green, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def prepare_pets_dataset(
    tmp_path, labels_by_split, file_format="tfrecord", label_feature=None, distinct_splits=True
):
    """Prepares a dataset as another project would: its builder is not registered with TFDS."""

    class Pets(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = label_feature or tfds.features.ClassLabel(names=["cat", "dog"])
            features = tfds.features.FeaturesDict({"photo": tfds.features.Image(), "pet": label})
            return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("photo", "pet"))

        def _split_generators(self, _):
            return {
                split: self._generate_examples(split, labels) for split, labels in labels_by_split.items()
            }

        def _generate_examples(self, split, labels):
            for index, label in enumerate(labels):
                green = len(split) if distinct_splits else 0
                yield (
                    index,
                    {"photo": encode_png(100 + 50 * label, 6 + index, green + 20 * index), "pet": label},
                )

    with patches.patch_tensorflow_calls():
        Pets(data_dir=tmp_path / "tfds", file_format=file_format).download_and_prepare()


LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="TFDS installs array_record only on Linux")


@pytest.mark.parametrize(
    "file_format", ["tfrecord", "parquet", pytest.param("array_record", marks=LINUX_ONLY)]
)
def test_prepared_dataset_loads_in_each_file_format(tmp_path, file_format):
    prepare_pets_dataset(tmp_path, {"train": [0, 1, 1], "test": [1, 0]}, file_format)
    with pytest.raises(InputError, match="image_size"):
        load_dataset("pets")
    dataset = load_dataset("pets", image_size=4)
    assert dataset.class_names == ("cat", "dog")
    assert dataset.train.images.shape == (3, 4, 4, 3)
    assert sorted(dataset.train.labels) == [0, 1, 1]
    np.testing.assert_array_equal(dataset.train.images[:, 0, 0, 0], 100 + 50 * dataset.train.labels)


def test_overlap_between_tfds_splits_is_removed(tmp_path, caplog):
    prepare_pets_dataset(tmp_path, {"train": [0, 1, 0], "test": [0]}, distinct_splits=False)
    assert len(load_dataset("pets", image_size=4).train) == 2
    assert "1 of the 3 train images of pets are also in its test split" in caplog.text


def test_regenerated_dataset_invalidates_cache(tmp_path):
    for count in (1, 2):
        shutil.rmtree(tmp_path / "tfds", ignore_errors=True)
        prepare_pets_dataset(tmp_path, {"train": [0, 1], "test": [1] * count})
        assert len(load_dataset("pets", image_size=4).test) == count


def test_unlabelled_test_split_falls_back_to_validation(tmp_path, caplog):
    prepare_pets_dataset(tmp_path, {"train": [0, 1], "validation": [1], "test": [-1, -1]})
    assert load_dataset("pets", image_size=4).test.labels.tolist() == [1]
    assert "validation split" in caplog.text
    assert load_test_split("pets", 4)[0].fingerprint() == load_dataset("pets", 4).test.fingerprint()


@pytest.mark.parametrize(
    ("splits", "label_feature", "message"),
    [
        ({"train": [0, 1]}, None, "has the splits train,"),
        ({"train": [0, 1, -1], "test": [0]}, None, "unlabelled"),
        ({"train": [0, 1], "test": [0]}, np.int64, "image classification"),
    ],
)
def test_unsupported_datasets_are_rejected(tmp_path, splits, label_feature, message):
    prepare_pets_dataset(tmp_path, splits, label_feature=label_feature)
    with pytest.raises(InputError, match=message):
        load_dataset("pets", image_size=4)


@pytest.mark.parametrize("end_index", [0, -1])
def test_truncated_shard_is_reported(tmp_path, end_index):
    prepare_pets_dataset(tmp_path, {"train": [0, 1], "test": [0]})
    (shard,) = tmp_path.glob("tfds/pets/*/*train.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:end_index])
    with pytest.raises(InputError, match=f"corrupt.*Delete {shard.parent}"):
        load_dataset("pets", image_size=4)


def test_write_records_matches_tensorflow(tmp_path):
    write_records(tmp_path / "records", [b"ovp"])
    expected = "0300000000000000b099490e6f7670ac46ca49"  # from tf.io.TFRecordWriter
    assert (tmp_path / "records").read_bytes().hex() == expected
