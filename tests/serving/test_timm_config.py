"""Tests timm's config.json and hub downloads, with generated weights and a loopback server."""

import functools
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from ovp_jax.errors import InputError
from ovp_jax.serving.pretrained import load_pretrained
from ovp_jax.serving.timm_config import read_timm_config


@pytest.fixture(scope="module")
def backbone_arrays():
    """Returns the arrays of timm's resnet18 with num_classes=0."""
    arrays = {}

    def add_layer(conv, norm, shape):
        arrays[f"{conv}.weight"] = np.zeros(shape, np.float16)
        for name in ("weight", "bias", "running_mean", "running_var"):
            arrays[f"{norm}.{name}"] = np.ones(shape[0], np.float16)

    add_layer("conv1", "bn1", (64, 3, 7, 7))
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        for block, layer in [(0, 1), (0, 2), (1, 1), (1, 2)]:
            shape = (outputs, inputs if (block, layer) == (0, 1) else outputs, 3, 3)
            add_layer(f"layer{stage}.{block}.conv{layer}", f"layer{stage}.{block}.bn{layer}", shape)
        if inputs != outputs:
            add_layer(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", (outputs, inputs, 1, 1))
    return arrays


@pytest.fixture
def read_config(tmp_path):
    def write_and_read_config(fields):
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"} | fields))
        return read_timm_config(tmp_path / "config.json")

    return write_and_read_config


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_args": {"act_layer": "gelu"}}, "act_layer='gelu'"),
        ({"model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"model_args": {"aa_layer": "blur"}}, "aa_layer='blur'"),
        ({"model_args": {"block_args": {"attn_layer": "eca"}}}, "block_args="),
        ({"model_args": {"future_argument": 1}}, "future_argument=1"),
        ({"model_args": {"in_chans": 1}}, "mean and std need"),
        ({"architecture": "mobilenetv2_100", "model_args": {"act_layer": "relu"}}, "act_layer='relu'"),
        ({"architecture": "tf_efficientnet_b0"}, "architecture is 'tf_efficientnet_b0'"),
        ({"global_pool": "max"}, "global_pool is 'max'"),
        ({"architecture": "resnetblur18"}, "architecture is 'resnetblur18'"),
        ({"pretrained_cfg": {"crop_mode": "squash"}}, "crop_mode is 'squash'"),
        ({"pretrained_cfg": {"crop_pct": 1.15}}, "crop_pct is 1.15"),
        ({"pretrained_cfg": {"interpolation": "random"}}, "interpolation is 'random'"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset is 1"),
        ({"pretrained_cfg": {"custom_load": True}}, "custom_load is True"),
        ({"pretrained_cfg": []}, "must be JSON objects"),
    ],
)
def test_unsupported_field_is_rejected(fields, message, read_config):
    with pytest.raises(InputError, match=message):
        read_config(fields)


def test_supported_fields_are_applied(read_config):
    fields = {"input_size": [3, 64, 64], "mean": [0.5], "std": [0.2], "crop_pct": 0.9, "interpolation": "box"}
    model_args = {"act_layer": "relu", "output_stride": 32, "aa_layer": None, "drop_path_rate": 0.1}
    nested = read_config({"pretrained_cfg": fields, "label_names": {"1": "dog"}, "model_args": model_args})
    flat = read_config(fields | {"labels": ["0", "dog"]})
    for config in (nested, flat):
        preprocessing = config.build_preprocessing()
        assert (preprocessing.image_shape, preprocessing.mean) == ((71, 71, 3), (127.5,) * 3)
        assert (preprocessing.resizing, preprocessing.cropped_shape) == ((71, 71, "box", 0.9), (64, 64))
        assert config.get_class_names(2) == ("0", "dog")
        with pytest.raises(InputError, match="label_names"):
            config.get_class_names(1)
    grayscale = read_config({"pretrained_cfg": fields, "model_args": {"in_chans": 1}})
    assert grayscale.build_preprocessing().image_shape == (71, 71, 1)


def test_label_names_are_loaded_without_changing_fingerprint(backbone_arrays, read_config, tmp_path):
    head = {"fc.weight": np.ones((2, 512), np.float32), "fc.bias": np.ones(2, np.float32)}
    safetensors.numpy.save_file(backbone_arrays | head, tmp_path / "model.safetensors")
    read_config({"label_names": ["cat", "dog"], "pretrained_cfg": {"crop_pct": 0.9}})
    model = load_pretrained(str(tmp_path))
    assert model.class_names == ("cat", "dog")
    assert (
        model.compute_fingerprint() == "ec95d29238ee36f1"
    )  # as release 0.3.1 stored it in a fine-tuning run


@pytest.fixture
def hub_server(backbone_arrays, tmp_path, monkeypatch):
    """Serves timm/backbone at revision v2, timm/pickled without safetensors, and timm/gated."""
    commit = "a" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, _, name, _, revision, filename = self.path.split("/")
            status, error_code, content = 200, "", b'{"architecture": "resnet18", "num_classes": 0}'
            if name == "gated":
                status, error_code = 403, "GatedRepo"
            elif name not in ("backbone", "pickled"):
                status, error_code = 404, "RepoNotFound"
            elif revision not in ("v2", commit):
                status, error_code = 404, "RevisionNotFound"
            elif filename == "model.safetensors" and name == "pickled":
                status, error_code = 404, "EntryNotFound"
            elif filename == "model.safetensors":
                content = safetensors.numpy.save(backbone_arrays)
            self.send_response(status)
            headers = {
                "X-Error-Code": error_code,
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha256(content).hexdigest(),
            }
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "hub",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(tmp_path)
        Path("timm/local").mkdir(parents=True)
        yield
        server.shutdown()


def test_backbone_revision_downloads_beside_timm_directory(hub_server):
    head = load_pretrained("timm/backbone@v2").variables["params"]["Dense_0"]
    np.testing.assert_array_equal(head["kernel"], np.zeros((512, 1)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("timm/gated", "is gated"),
        ("timm/pickled@v2", r"has no model\.safetensors\. Pickled \.bin"),
        ("hf-hub:timm/backbone@v3", "has no revision 'v3'"),
        ("timm/locall", "does not exist.*Did you mean 'timm/local'"),
    ],
)
def test_hub_error_names_cause(source, message, hub_server):
    with pytest.raises(InputError, match=message):
        load_pretrained(source)
