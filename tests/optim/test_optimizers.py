from types import SimpleNamespace

import chex
import jax
import numpy as np
import optax
import pytest

from ovp_jax import factorize_params
from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.factors import METHODS
from ovp_jax.factors.tree import get_nodes_by_path
from ovp_jax.models import build_model
from ovp_jax.models.adapters.network import NetworkAdapter
from ovp_jax.optim.groups import label_parameters
from ovp_jax.optim.optimizers import OPTIMIZERS
from ovp_jax.training.optimizer import make_optimizer

SHAPES = {
    "conv": {"kernel": (3, 3, 4, 6), "bias": (6,)},
    "norm": {"scale": (6,)},
    "head": {"kernel": (6, 3), "bias": (3,)},
}


def create_tree(seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: random.normal(size=shape).astype("float32"), SHAPES, is_leaf=lambda x: type(x) is tuple
    )


def compute_first_update(params, grads, factory=None, **settings):
    adapter = SimpleNamespace(head_paths=("head",))
    optimizer = make_optimizer(load_config("vgg11", **settings), 10, adapter, factory)
    return jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params)[0])()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_weight_decay_of_each_group(optimizer):
    params = factorize_params(create_tree(0), "tqrd")
    grads = optax.tree.zeros_like(params)
    settings = {"lr": 0.5, "weight_decay": 0.25, "other_weight_decay": 0.125}
    updates = compute_first_update(params, grads, optimizer=optimizer, **settings)
    weight_decays = {"conv": {"kernel": 0.25, "bias": 0}, "norm": 0.125, "head": {"kernel": 0.125, "bias": 0}}
    expected = jax.tree.map(
        lambda weight_decay, node: optax.tree.scale(-0.5 * weight_decay, node), weight_decays, params
    )
    chex.assert_trees_all_close(updates, expected)


@pytest.mark.parametrize("method", ["none", "tqrd", "scaled_qr"])
def test_muon_orthogonalizes_kernel_and_tall_factor(method):
    params = factorize_params(create_tree(0), method)
    random = np.random.default_rng(1)
    # The common component gives the gradient one dominant singular value.
    grads = jax.tree.map(
        lambda x: (random.normal(size=x.shape) + 3 * random.normal(size=(*x.shape[:-1], 1))).astype(
            "float32"
        ),
        params,
    )
    updates = compute_first_update(params, grads, optimizer="muon", lr=1, weight_decay=0)
    update, gradient = (
        max(jax.tree.leaves(tree["conv"]["kernel"]), key=np.size).reshape(36, 6) for tree in (updates, grads)
    )
    u, _, vt = np.linalg.svd(np.float64(gradient), full_matrices=False)
    # In the gradient's singular basis, the update is diagonal and near its scale of 0.2 * sqrt(36).
    projection = -u.T @ update @ vt.T / 1.2
    np.testing.assert_allclose(projection, np.diag(np.diag(projection)), atol=1e-3)
    np.testing.assert_allclose(np.diag(projection), 0.92, atol=0.26)
    np.testing.assert_allclose(updates["head"]["kernel"], -np.sign(grads["head"]["kernel"]), atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_muon_group_contains_only_kernel_sized_factors(method):
    kernel = jax.ShapeDtypeStruct((3, 3, 16, 24), "float32")
    params = jax.eval_shape(lambda kernel: factorize_params({"conv": {"kernel": kernel}}, method), kernel)
    (factors,), (labels,) = (
        get_nodes_by_path(tree)["conv/kernel"].values() for tree in (params, label_parameters(params, ()))
    )
    tall_sizes = [factors[name].size for name, label in labels.items() if label == "kernel"]
    assert tall_sizes and min(tall_sizes) >= kernel.size


def test_vgg_head_is_not_in_muon_group():
    adapter = NetworkAdapter(build_model("vgg11"), (32, 32, 3))
    labels = label_parameters(adapter.get_variable_shapes()["params"], adapter.head_paths)
    paths = [path for path, label in get_nodes_by_path(labels).items() if label == "kernel"]
    assert len(paths) == 8 and all("/Conv_" in path for path in paths)


def test_adamw_matches_optax():
    params, grads = create_tree(0), create_tree(1)
    reference = optax.adamw(0.5, weight_decay=0.25)
    updates = compute_first_update(
        params, grads, optimizer="adamw", lr=0.5, weight_decay=0.25, bias_weight_decay=0.25
    )
    chex.assert_trees_all_close(
        updates, reference.update(grads, reference.init(params), params)[0], atol=1e-5
    )


def test_factory_receives_schedule_and_weight_decay():
    params, grads = create_tree(0), create_tree(1)
    updates = compute_first_update(
        params,
        grads,
        lambda schedule, weight_decay: optax.lion(schedule, weight_decay=weight_decay),
        lr=0.5,
        weight_decay=2,
    )
    expected = jax.tree.map(lambda param, grad: -0.5 * (np.sign(grad) + 2 * param), params, grads)
    chex.assert_trees_all_close(updates, expected, atol=1e-6)


def test_changed_optimizer_resets_omitted_settings(tmp_path):
    defaults = OPTIMIZERS["adamw"].defaults
    config = load_config("quickstart", optimizer="adamw", weight_decay=0.5)
    assert (config.lr, config.weight_decay) == (defaults["lr"], 0.5)
    assert load_config("quickstart", optimizer="sgd") == load_config("quickstart")
    (tmp_path / "adamw.toml").write_text('optimizer = "adamw"\nlr = 0.5')
    config = load_config(tmp_path / "adamw.toml")
    assert (config.lr, config.weight_decay) == (0.5, defaults["weight_decay"])
    with pytest.raises(InputError, match="decay_on='product' requires optimizer='sgd'"):
        load_config(config, decay_on="product")
