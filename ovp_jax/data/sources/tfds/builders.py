"""Finds a prepared TFDS dataset on disk, or downloads and prepares it with its builder."""

import importlib.util
import re
from contextlib import nullcontext, suppress
from pathlib import Path

import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError
from tensorflow_datasets.core.read_only_builder import builder_from_files
from tensorflow_datasets.core.registered import DatasetNotFoundError

from ovp_jax.data.checks import format_list
from ovp_jax.data.sources.tfds.decoding import get_feature_keys
from ovp_jax.data.sources.tfds.downloads import patch_downloads
from ovp_jax.data.sources.tfds.patches import patch_tensorflow_calls
from ovp_jax.errors import InputError, format_suggestion

_TENSORFLOW_FREE_DATASETS = ("cifar10", "cifar100", "emnist", "fashion_mnist", "mnist")


class UnknownNameError(LookupError):
    """The name is not a TFDS dataset. `known_names` lists the registered and prepared datasets."""

    def __init__(self, known_names: tuple[str, ...]) -> None:
        self.known_names = known_names


def load_prepared_builder(name: str, data_dir: Path) -> tfds.core.DatasetBuilder:
    """Loads a TFDS dataset's builder, downloading and preparing the dataset if necessary.

    Args:
      name: the TFDS name, as `dataset[/config][:version]`.
      data_dir: the TFDS data directory.

    Returns:
      A read-only builder, which needs neither the dataset's code nor TensorFlow.

    Raises:
      UnknownNameError: if `name` is neither registered with TFDS nor prepared in `data_dir`.
      InputError: if the dataset is not for image classification, or cannot be downloaded or prepared.
    """
    dataset_name = re.split("[/:]", name)[0]
    if dataset_name.isidentifier() and (data_dir / dataset_name).is_dir():
        with suppress(DatasetNotFoundError):
            return builder_from_files(name, data_dir=data_dir)
    if dataset_name not in _TENSORFLOW_FREE_DATASETS:
        _check_preparable(dataset_name, data_dir)
    with patch_tensorflow_calls() if dataset_name in _TENSORFLOW_FREE_DATASETS else nullcontext():
        builder = _create_builder(name, dataset_name, data_dir)
        get_feature_keys(builder.info)  # rejects unsupported datasets before downloading
        _download_and_prepare(builder, data_dir)
    return tfds.builder_from_directory(builder.data_dir)


def _check_preparable(dataset_name: str, data_dir: Path) -> None:
    known_names = tfds.list_builders(with_community_datasets=False)
    if dataset_name not in known_names:
        prepared_names = {directory.name for directory in data_dir.glob("*")} - {"downloads", dataset_name}
        raise UnknownNameError((*known_names, *prepared_names))
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"{dataset_name} is not prepared in {data_dir}, and preparing it needs TensorFlow. "
            "Install the tfds extra (pip install 'ovp-jax[tfds]'), "
            "or set TFDS_DATA_DIR to a directory where it is prepared."
        )


def _create_builder(name: str, dataset_name: str, data_dir: Path) -> tfds.core.DatasetBuilder:
    builder_class = tfds.builder_cls(dataset_name)
    variant, _, version = name.partition(":")
    config = variant.partition("/")[2]
    if config and config not in builder_class.builder_configs:
        variants = [f"{dataset_name}/{other}" for other in builder_class.builder_configs] or [dataset_name]
        raise InputError(f"TFDS has no {variant!r}. {format_suggestion(variant, variants)}")
    builder = builder_class(data_dir=data_dir, config=config or None)
    if version and version != str(builder.version):
        raise InputError(
            f"{name} is not prepared, and TFDS prepares only {variant}:{builder.version}. Use that version."
        )
    return builder


def _download_and_prepare(builder: tfds.core.DatasetBuilder, data_dir: Path) -> None:
    manual_dir = data_dir / "downloads" / "manual"
    file_names = (
        format_list([info.filename or url for url, info in (builder.url_infos or {}).items()]) or "its files"
    )
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not any(manual_dir.glob("*")):
        raise InputError(
            f"{builder.name} must be downloaded manually into {manual_dir}. "
            + " ".join(builder.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
        )
    manual_dir.mkdir(parents=True, exist_ok=True)
    try:
        # The lock prevents concurrent runs from overwriting each other's downloads and extracted files.
        with FileLock(manual_dir.parent / f"{builder.name}.lock"), patch_downloads():
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except tfds.download.DownloadError as error:
        raise InputError(
            f"Cannot download {builder.name}: {str(error).rstrip('.')}.\n"
            "Without a network, set data to 'sample', an image directory or an .npz file, "
            f"or copy {file_names} from another machine into {manual_dir}."
        ) from error
    except NonMatchingChecksumError as error:
        raise InputError(
            f"{str(error).splitlines()[0]} the file is corrupt or not the official one. Delete it and retry."
        ) from error
    except ImportError as error:
        raise InputError(f"Preparing {builder.name} requires another package. Install it: {error}") from error
