"""Isolated data directories, and small archives in the official formats served on loopback."""

import gzip
import hashlib
import http.server
import io
import socket
import struct
import tarfile
import threading
import zipfile
from functools import partial

import numpy as np
import pytest

from ovp_jax.data import Dataset, Split

TRAIN_COUNT, TEST_COUNT = 100, 20


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Gives each test empty cache and TFDS directories, and fails it if it resolves a non-loopback host."""
    monkeypatch.setenv("OVP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "*")
    getaddrinfo, other_hosts = socket.getaddrinfo, []

    def resolve_loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            other_hosts.append(host)
            raise socket.gaierror(f"a test tried to reach {host}")
        return getaddrinfo(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    yield
    assert not other_hosts


@pytest.fixture
def redirect_downloads(monkeypatch):
    """Returns a function that redirects all TFDS downloads to the given loopback port."""
    from tensorflow_datasets.core.download import downloader

    open_url = downloader._open_with_requests

    def redirect_to_port(port):
        def open_on_loopback(url, **options):
            return open_url(f"http://127.0.0.1:{port}/{url.rpartition('/')[2]}", **options)

        monkeypatch.setattr(downloader, "_open_with_requests", open_on_loopback)

    return redirect_to_port


@pytest.fixture
def serve_dataset(tmp_path, monkeypatch, redirect_downloads):
    """Returns a function that serves a small synthetic download for a TFDS name and returns its Dataset.

    Only the address, the expected checksums and the expected counts differ from a real download.
    The files are in `tmp_path / "served"`.
    """
    from tensorflow_datasets.core.download import checksums
    from tensorflow_datasets.image_classification import mnist

    directory = tmp_path / "served"
    directory.mkdir()
    load_official_url_infos, served_url_infos = checksums.load_url_infos, {}

    def load_url_infos(path):
        return {
            url: served_url_infos.get(info.filename, info)
            for url, info in load_official_url_infos(path).items()
        }

    monkeypatch.setattr(checksums, "load_url_infos", load_url_infos)
    # TFDS caches checksums per process and per builder class.
    monkeypatch.setattr(checksums, "get_all_url_infos", dict)
    monkeypatch.setattr(
        "tensorflow_datasets.core.DatasetBuilder.url_infos",
        property(lambda self: load_url_infos(self._checksums_path)),
    )
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", TRAIN_COUNT)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", TEST_COUNT)
    for config in mnist.EMNIST.builder_configs.values():
        monkeypatch.setattr(config, "train_examples", TRAIN_COUNT)
        monkeypatch.setattr(config, "test_examples", TEST_COUNT)

    def publish_dataset(name):
        dataset, files = DOWNLOAD_FACTORIES[name]()
        for filename, content in files.items():
            (directory / filename).write_bytes(content)
            served_url_infos[filename] = checksums.UrlInfo(
                len(content), hashlib.sha256(content).hexdigest(), filename
            )
        return dataset

    handler = partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        redirect_downloads(server.server_port)
        yield publish_dataset
        server.shutdown()


def make_random_dataset(shape, class_names):
    rng = np.random.default_rng(0)
    train, test = (
        Split(
            rng.integers(256, size=(count, *shape), dtype=np.uint8),
            rng.permutation(max(count, len(class_names)))[:count].astype(np.int32) % len(class_names),
        )
        for count in (TRAIN_COUNT, TEST_COUNT)
    )
    return Dataset(train, test, tuple(class_names))


def encode_cifar_rows(split, *label_columns):
    planes = split.images.transpose(0, 3, 1, 2).reshape(len(split), -1)
    return np.column_stack([*label_columns, planes]).astype(np.uint8)


def encode_lines(names):
    return "".join(f"{name}\n" for name in names).encode()


def encode_tar_gz(directory, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{directory}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_cifar10_download():
    data = make_random_dataset((32, 32, 3), [f"kind{label}" for label in range(10)])
    batches = np.split(encode_cifar_rows(data.train, data.train.labels), 5)
    files = {f"data_batch_{number}.bin": rows.tobytes() for number, rows in enumerate(batches, start=1)}
    files["test_batch.bin"] = encode_cifar_rows(data.test, data.test.labels).tobytes()
    files["batches.meta.txt"] = encode_lines(data.class_names)
    return data, {"cifar-10-binary.tar.gz": encode_tar_gz("cifar-10-batches-bin", files)}


def make_cifar100_download():
    data = make_random_dataset((32, 32, 3), [f"fine{label}" for label in range(100)])
    files = {
        f"{name}.bin": encode_cifar_rows(split, split.labels // 5, split.labels).tobytes()
        for name, split in (("train", data.train), ("test", data.test))
    }
    files["coarse_label_names.txt"] = encode_lines(f"coarse{label}" for label in range(20))
    files["fine_label_names.txt"] = encode_lines(data.class_names)
    return data, {"cifar-100-binary.tar.gz": encode_tar_gz("cifar-100-binary", files)}


def encode_idx_gz(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return gzip.compress(header + array.astype(np.uint8).tobytes())


def make_idx_files(prefix, images, labels):
    return {
        f"{prefix}-images-idx3-ubyte.gz": encode_idx_gz(images),
        f"{prefix}-labels-idx1-ubyte.gz": encode_idx_gz(labels),
    }


def make_mnist_download(class_names):
    data = make_random_dataset((28, 28, 1), class_names)
    files = make_idx_files("train", data.train.images[..., 0], data.train.labels)
    return data, files | make_idx_files("t10k", data.test.images[..., 0], data.test.labels)


def make_emnist_download(variant, class_names, first_label):
    data = make_random_dataset((28, 28, 1), class_names)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, split in (("train", data.train), ("test", data.test)):
            transposed_images = split.images[..., 0].swapaxes(1, 2)
            labels = split.labels + first_label
            for path, content in make_idx_files(
                f"gzip/emnist-{variant}-{name}", transposed_images, labels
            ).items():
                archive.writestr(path, content)
    return data, {"gzip.zip": buffer.getvalue()}


FASHION_MNIST_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
DOWNLOAD_FACTORIES = {
    "cifar10": make_cifar10_download,
    "cifar100": make_cifar100_download,
    "emnist/balanced": partial(
        make_emnist_download, "balanced", "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabdefghnqrt", 0
    ),
    "emnist/letters": partial(make_emnist_download, "letters", "ABCDEFGHIJKLMNOPQRSTUVWXYZ", 1),
    "fashion_mnist": partial(make_mnist_download, FASHION_MNIST_CLASSES.split(",")),
    "mnist": partial(make_mnist_download, "0123456789"),
}
