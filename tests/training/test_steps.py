import jax
import numpy as np
import optax
import pytest

from ovp_jax.config import load_config
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.serving import ModelSpec
from ovp_jax.training import TrainState
from ovp_jax.training.state import create_initial_state
from ovp_jax.training.steps import make_train_steps

KEY = jax.random.key(0)
PREPROCESSING = Preprocessing(image_shape=(32, 32, 1), mean=[0], std=[1])


def test_config_sets_optimizer_and_network_options():
    settings = {"lr": 0.5, "momentum": 0.8, "nesterov": True, "weight_decay": 0.25, "bias_lr": 0.1}
    config = load_config("vgg11", bias_weight_decay=0.5, precision="bfloat16", init="normal", **settings)
    spec = ModelSpec(model="vgg11", width=0.0625, class_names=("a", "b"), preparation=PREPROCESSING)
    adapter = spec.create_adapter(config.precision, config.init)
    state = jax.eval_shape(lambda: create_initial_state(config, adapter, 10, KEY))
    assert (adapter.network.dtype, adapter.network.kernel_init) == (jax.numpy.bfloat16, "normal")
    params = {"kernel": np.float32(2), "bias": np.float32(2)}
    updates, _ = state.tx.update({"kernel": 1.0, "bias": 1.0}, state.tx.init(params), params)
    expected = {"kernel": -0.5 * 1.8 * (1 + 0.25 * 2), "bias": -0.1 * 1.8 * (1 + 0.5 * 2)}
    assert jax.tree.map(float, updates) == pytest.approx(expected)


def test_flip_and_crop_change_loss():
    def apply_to_corner(variables, inputs, **_):
        return inputs[:, 0, :2, 0] * variables["params"]["gain"] / 99, {"batch_stats": {}}

    images, losses = np.random.default_rng(0).integers(256, size=(1, 8, 32, 32, 1), dtype=np.uint8), set()
    for settings in ({}, {"flip": True}, {"crop": True}):
        state = TrainState.create(
            apply_fn=apply_to_corner, params={"gain": np.ones((1, 2))}, tx=optax.sgd(0.1), batch_stats={}
        )
        steps = make_train_steps(
            load_config("vgg11", **settings),
            PREPROCESSING,
            np.ones(2),
            lambda hyperparameters: optax.sgd(0.1),
        )
        losses.add(float(steps(state, KEY, {}, images, np.zeros((1, 8), np.int32))[1][0]))
    assert len(losses) == 3


@pytest.mark.parametrize(
    ("logit_adjustment", "prior"), [(None, np.full(3, 1 / 3)), (0.5, np.array([6, 3, 1]) / 10)]
)
def test_loss_is_smoothed_and_adjusted_cross_entropy(logit_adjustment, prior):
    logits = np.array([[2.0, 0, -1], [0, 1, 3]], np.float32)
    state = TrainState.create(
        apply_fn=lambda variables, *_, **__: (variables["params"]["logits"], {"batch_stats": {}}),
        params={"logits": logits},
        tx=optax.sgd(0.1),
        batch_stats={},
    )
    steps = make_train_steps(
        load_config("vgg11", label_smoothing=0.3, logit_adjustment=logit_adjustment),
        Preprocessing(image_shape=(1, 1, 1), mean=[0], std=[1]),
        np.array([36, 9, 1]),
        lambda hyperparameters: state.tx,
    )
    _, losses = steps(state, KEY, {}, np.zeros((1, 2, 1, 1, 1), np.uint8), np.array([[0, 1]]))
    probabilities = prior * np.exp(logits) / (prior * np.exp(logits)).sum(1, keepdims=True)
    targets = 0.7 * np.eye(3)[:2] + 0.3 * prior
    assert losses[0] == pytest.approx(-(targets * np.log(probabilities)).sum(1).mean(), rel=1e-5)
