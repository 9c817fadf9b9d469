import jax
import numpy as np
import pytest

from ovp_jax.config import load_config
from ovp_jax.models import build_model
from ovp_jax.models.adapters import NetworkAdapter
from ovp_jax.training.optimizer import make_optimizer


@pytest.mark.parametrize(
    ("model", "pretrained", "optimizer", "expected_head_update", "expected_backbone_updates"),
    [
        ("convnext_atto", "source", "sgd", 0.2, [0.003, 0.02]),  # the first filter's update is clipped
        ("mobilenetv2", "source", "sgd", 0.2, [0.003, 0.02]),
        ("mobilenetv2", "source", "adamw", 1, [0.003, 0.1]),
        ("mobilenetv2", None, "sgd", 1, [1, 1]),
        ("resnet18", "source", "sgd", 1, [0.1, 0.1]),
    ],
)
def test_fine_tuning_limits_compact_models(
    model, pretrained, optimizer, expected_head_update, expected_backbone_updates
):
    config = load_config(
        "vgg11", pretrained=pretrained, optimizer=optimizer, lr=1, momentum=0, weight_decay=0
    )
    adapter = NetworkAdapter(build_model(model), (32, 32, 3))
    (head,), kernel = adapter.classifier_paths, np.full((1, 1, 4, 2), [1, 100], np.float32)
    params = {"C1": {"kernel": kernel}, head: {"kernel": np.zeros((2, 2), np.float32)}}
    transformation = make_optimizer(config, 1, adapter)
    updates, _ = jax.jit(transformation.update)(
        jax.tree.map(np.ones_like, params), transformation.init(params), params
    )
    np.testing.assert_allclose(-updates[head]["kernel"], expected_head_update, rtol=1e-4)
    np.testing.assert_allclose(-updates["C1"]["kernel"][0, 0], [expected_backbone_updates] * 4, rtol=1e-4)
