"""Tests the contract of every method. A test's docstring names the bug of other projects that it covers."""

import warnings

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st

from ovp_jax import (
    FactorizedConv,
    add_decayed_kernels,
    collapse_params,
    factorize_params,
    find_convolutions,
    refactorize_params,
    update_average,
)
from ovp_jax.factors import METHODS, get_method

pytestmark = pytest.mark.parametrize("method", [*METHODS, "spectral-2"])
KEY, SHAPE = jax.random.key(0), (3, 4, 5, 5)


def pad_centered(branch, shape):
    kernel = np.zeros(shape)
    kernel[tuple(slice((a - b) // 2, (a - b) // 2 + b) for a, b in zip(shape, branch.shape, strict=True))] = (
        branch
    )
    return kernel


def compose_branches(full, full_scale, identity=None, **other_factors):
    padded_branches = [
        pad_centered(other_factors[name] * other_factors[f"{name}_scale"], full.shape)
        for name in other_factors
        if "_" not in name
    ]
    if identity is not None:
        padded_branches.append(pad_centered(np.diag(identity)[None, None], full.shape))
    return full * full_scale + sum(padded_branches)


def compose_orepa(inner, depthwise, **factors):
    height, width, input_count, output_count = shape = factors["full"].shape
    rows, columns = np.indices((height, width)) + 0.5
    basis_functions = [np.cos(np.pi * k * rows / height) for k in range(1, height)]
    basis_functions += [np.cos(np.pi * k * columns / width) for k in range(1, width)]
    kernels = {
        "full": factors["full"],
        "point": pad_centered(factors["point"], shape),
        "average": factors["average"] * np.ones(shape) / (height * width),
        "sequence": ((inner + np.eye(input_count)) @ factors["sequence"]).reshape(shape),
        "cosine": factors["cosine"]
        * np.stack([basis_functions[o % len(basis_functions)] for o in range(output_count)], -1)[:, :, None],
        "separable": np.einsum("cte,ced->tcd", depthwise, factors["separable"]).reshape(shape),
    }
    return sum(kernel * factors[f"{name}_scale"] for name, kernel in kernels.items())


def compose_whitened(kernel, r):
    weights = np.outer([1, 2, 1], [3, 5, 5, 3])[:, :, None, None]
    product = (r.T @ kernel.reshape(len(r), -1)).reshape(SHAPE) / np.sqrt(np.sum(r**2) / len(r))
    return product * np.sqrt(weights / weights.mean())


# Reference implementations of `compose` in float64 NumPy, for a 2-D window.
REFERENCE_COMPOSE_FUNCTIONS = {
    "tqrd": lambda q, r: np.einsum("kcd,khw->hwcd", q, r),
    "rsvd": lambda u, s, vt: np.einsum("kcd,kl,lhw->hwcd", u, s, vt),
    "lu": lambda **factors: np.einsum("kcd,khw->hwcd", factors["l"], factors["u"]),
    "doconv": lambda w, d: (
        w.transpose(1, 2, 0, 3) + np.einsum("tis,iso->tio", d, w.reshape(5, -1, 5)).reshape(SHAPE)
    ),
    "expandnet": lambda a, w, b: a @ w @ b,
    "acnet": compose_branches,
    "repvgg": compose_branches,
    "orepa": compose_orepa,
    "spectral": lambda u, v, rest=0: u[:, None] @ v + rest,
    "scaled_qr": lambda kernel, r: kernel + (r.T @ kernel.reshape(len(r), -1)).reshape(SHAPE) / (4 * 5**0.5),
    "normed": lambda direction, length: length * direction / np.linalg.norm(direction.reshape(-1, 5), axis=0),
    "whitened": compose_whitened,
}


def sample_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def factorize_array(kernel, method):
    with warnings.catch_warnings(action="ignore"):
        return factorize_params({"kernel": kernel}, method, where="kernel")


def make_perturbed_factors(method, seed=1):
    """Returns a factorized tree with every entry perturbed, and its reference kernel."""
    random = np.random.default_rng(seed)
    tree = jax.tree.map(
        lambda factor: np.float32(np.asarray(factor) + 0.3 * random.normal(size=factor.shape)),
        factorize_array(sample_normal(SHAPE), method),
    )
    return tree, compute_reference_kernel(method, tree)


def compute_reference_kernel(method, tree):
    return REFERENCE_COMPOSE_FUNCTIONS[method.partition("-")[0]](
        **jax.tree.map(np.float64, tree["kernel"][f"ovp_{method}"])
    )


@jax.jit
def compute_vjp(tree, direction):
    return jax.grad(lambda tree: (collapse_params(tree)["kernel"] * direction).sum())(tree)


@settings(max_examples=6)
@given(shape=st.lists(st.integers(1, 4), min_size=3, max_size=5), seed=st.integers(0, 99))
def test_round_trip_preserves_kernel_of_any_shape(method, shape, seed):
    """Bug: grouped and depthwise layers raise shape errors."""
    kernel = sample_normal(shape, seed)
    tree = factorize_array(kernel, method)
    assert (tree["kernel"] is kernel) == bool(get_method(method).unsuited(kernel.shape))
    np.testing.assert_allclose(collapse_params(tree)["kernel"], kernel, atol=1e-5)


def test_compose_matches_numpy_reference(method):
    """Bug: collapsed kernels are flipped."""
    tree, expected = make_perturbed_factors(method)
    np.testing.assert_allclose(collapse_params(tree)["kernel"], expected, atol=1e-4)


def test_initial_gradients_are_nonzero_and_match_finite_differences(method):
    """Bug: branch scales get no gradient."""
    tree, direction = factorize_array(sample_normal(SHAPE), method), sample_normal(SHAPE, 1)
    (grads,) = compute_vjp(tree, direction)["kernel"].values()
    (factors,) = jax.tree.map(np.float64, tree["kernel"]).values()
    for name, grad in jax.device_get(grads).items():
        assert np.all(grad != 0), name
        perturbation = np.float64(sample_normal(grad.shape, 2))
        perturbed_factors = factors | {name: factors[name] + 1e-8 * perturbation}
        perturbed_kernel = compute_reference_kernel(method, {"kernel": {f"ovp_{method}": perturbed_factors}})
        expected = ((perturbed_kernel - compute_reference_kernel(method, tree)) * direction).sum() / 1e-8
        assert (grad * perturbation).sum() == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("kernel", [np.zeros(SHAPE), np.ones(SHAPE)], ids=["zero", "rank one"])
def test_degenerate_kernel_round_trips_and_gets_nonzero_gradients(method, kernel):
    tree = factorize_array(np.float32(kernel), method)
    np.testing.assert_allclose(collapse_params(tree)["kernel"], kernel, atol=1e-5)
    for seed in range(3):
        grads = jax.device_get(compute_vjp(tree, sample_normal(SHAPE, seed)))
        tree = jax.tree.map(lambda factor, grad: np.asarray(factor) - 0.01 * grad, tree, grads)
    assert all(np.all(grad != 0) for grad in jax.tree.leaves(grads))


def test_bfloat16_dtype_is_preserved(method):
    """Bug: SVD fails in bfloat16."""
    kernel = jnp.asarray(sample_normal(SHAPE), jnp.bfloat16)
    tree = factorize_array(kernel, method)
    assert {leaf.dtype for leaf in jax.tree.leaves([tree, collapse_params(tree)])} == {kernel.dtype}
    np.testing.assert_allclose(np.float32(collapse_params(tree)["kernel"]), np.float32(kernel), atol=0.05)


def test_factorize_and_collapse_are_idempotent(method):
    """Bug: a repeated conversion raises an exception."""
    tree, expected = make_perturbed_factors(method)
    chex.assert_trees_all_equal(factorize_params(tree, method), tree)
    restored = flax.serialization.msgpack_restore(flax.serialization.msgpack_serialize(tree))
    for converted in (
        collapse_params(tree),
        refactorize_params(tree),
        factorize_params(tree, "rsvd"),
        restored,
    ):
        np.testing.assert_allclose(collapse_params(converted)["kernel"], expected, atol=1e-4)


@pytest.mark.parametrize("layer_count", [1, 3])
def test_stacked_factors_collapse_per_layer(method, layer_count):
    trees, expected = zip(*(make_perturbed_factors(method, seed) for seed in range(layer_count)), strict=True)
    stack = jax.tree.map(lambda *factors: np.stack(factors), *trees)
    np.testing.assert_allclose(collapse_params(stack)["kernel"], np.stack(expected), atol=1e-4, strict=False)
    chex.assert_shape(collapse_params(stack)["kernel"], (layer_count, *SHAPE))


def test_update_average_averages_collapsed_kernels(method):
    """Bug: weight averaging gives incorrect kernels."""
    (first_tree, first_kernel), (second_tree, second_kernel) = (
        make_perturbed_factors(method, 1),
        make_perturbed_factors(method, 2),
    )
    average = update_average(
        update_average({"kernel": sample_normal(SHAPE)}, first_tree, 0.5, 1), second_tree, 0.5, 2
    )
    np.testing.assert_allclose(average["kernel"], (first_kernel + 2 * second_kernel) / 3, atol=1e-4)


def test_product_weight_decay_matches_penalty_gradient(method):
    """Bug: it is unspecified whether weight decay applies to the factors or to their product."""
    (tree, kernel), decay = make_perturbed_factors(method), add_decayed_kernels(0.5)
    updates, _ = jax.jit(decay.update)(jax.tree.map(np.zeros_like, tree), decay.init(tree), tree)
    chex.assert_trees_all_close(updates, compute_vjp(tree, np.float32(0.5 * kernel)), atol=1e-3, rtol=1e-4)


def test_factorized_conv_initialization_matches_conv(method):
    """Bug: no gain is measured, because the compared runs have different initial kernels."""
    x = sample_normal((2, 6, 6, 5))
    plain, factorized = (
        conv.init(KEY, x) for conv in (nn.Conv(5, (3, 4)), FactorizedConv(5, (3, 4), method=method))
    )
    assert list(factorized["params"]["kernel"]) == [f"ovp_{method}"]
    chex.assert_trees_all_close(collapse_params(factorized), plain, atol=1e-5)


class MixedConvModel(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(5, (3, 4), kernel_dilation=(2, 1), padding=[(1, 2), (0, 3)])(x)
        x = nn.relu(nn.BatchNorm(not train)(x))
        x = nn.Conv(5, (3, 4), feature_group_count=5, padding="CIRCULAR")(x)
        return nn.ConvTranspose(5, (3, 4), strides=(2, 1))(x)


def test_pretrained_model_trains_and_collapses_to_plain_program(method):
    """Bugs: pretrained weights do not load; outputs differ after conversion; dilation or padding is
    dropped; a factorized checkpoint is loaded into a collapsed model; inference is slower."""
    model, x = MixedConvModel(), sample_normal((2, 6, 6, 5))
    plain = jax.tree.map(lambda leaf: abs(sample_normal(leaf.shape)) / 9, jax.eval_shape(model.init, KEY, x))
    apply_model, sgd = jax.jit(model.apply), optax.sgd(1e-3)
    variables = factorize_params(plain, method, where=find_convolutions(model, x))
    chex.assert_trees_all_equal(variables["batch_stats"], plain["batch_stats"])
    np.testing.assert_allclose(apply_model(collapse_params(variables), x), apply_model(plain, x), atol=1e-4)

    @jax.jit
    def apply_step(variables):
        def compute_loss(params):
            output = model.apply(collapse_params(variables | {"params": params}), x)
            return jnp.square(output).mean(), output

        grads, output = jax.grad(compute_loss, has_aux=True)(variables["params"])
        return variables | {
            "params": optax.apply_updates(variables["params"], sgd.update(grads, sgd.init(grads))[0])
        }, output

    variables, initial_output = apply_step(variables)
    _, training_output = apply_step(variables)
    collapsed = collapse_params(variables)
    assert np.square(training_output).mean() < np.square(initial_output).mean()
    chex.assert_trees_all_equal_shapes_and_dtypes(collapsed, plain)
    np.testing.assert_allclose(apply_model(collapsed, x), training_output, atol=1e-4)
    assert apply_model.lower(collapsed, x).as_text() == apply_model.lower(plain, x).as_text()
