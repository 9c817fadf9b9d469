"""Tests factorization of unmodified Linen and NNX models with mixed layer types."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ovp_jax import (
    FactorizedConv,
    Method,
    collapse_params,
    factorize_optimizer,
    factorize_params,
    factors_of,
    find_convolutions,
    register_method,
    summarize,
    update_average,
)
from ovp_jax.factors import METHODS

KEY = jax.random.key(0)
SIGNAL = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
KERNEL = np.random.default_rng(0).normal(size=(3, 3, 4, 6)).astype(np.float32)


class ConvAttentionBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "in", "out"))
        return nn.MultiHeadAttention(2, use_bias=False)(nn.Conv(4, 3, kernel_init=init)(x)), None


class Conv3dBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(4, (2, 1, 3))(x.reshape(2, 2, 2, 2, 4)).reshape(x.shape)


JitConv3dBlock = nn.jit(Conv3dBlock)


class MixedLinenModel(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        x, _ = nn.scan(ConvAttentionBlock, metadata_params={nn.PARTITION_NAME: "layers"}, **options)(
            name="stack"
        )(x, None)
        x = nn.Dropout(0.5, deterministic=not train)(JitConv3dBlock(name="volume")(x))
        x = nn.ConvLocal(4, 3)(nn.ConvTranspose(4, 2)(x))
        return nn.Dense(2)(nn.WeightNorm(nn.Conv(4, 5, name="normed"))(x))


EXPECTED_KERNEL_SHAPES = {
    "stack/Conv_0/kernel": (3, 4, 4),
    "volume/Conv_0/kernel": (2, 1, 3, 4, 4),
    "ConvTranspose_0/kernel": (2, 4, 4),
    "normed/kernel": (5, 4, 4),
}


@pytest.fixture(scope="module")
def mixed_params():
    return jax.jit(lambda: MixedLinenModel().init(KEY, SIGNAL, False)["params"])()


def test_find_convolutions_selects_only_convolutions(mixed_params):
    for _ in range(2):  # `nn.jit` has a cached trace in the second iteration
        assert find_convolutions(MixedLinenModel(), SIGNAL, train=False).shapes == EXPECTED_KERNEL_SHAPES
    assert find_convolutions(MixedLinenModel(), SIGNAL, True).shapes == EXPECTED_KERNEL_SHAPES


@pytest.mark.parametrize("method", ["tqrd", "spectral", "orepa"])
def test_stacked_layers_get_separate_factors_and_keep_partitioning(mixed_params, method):
    tree = factorize_params(mixed_params, method, where=find_convolutions(MixedLinenModel(), SIGNAL, False))
    assert {path for path, layer in summarize(tree).items() if layer.method} == EXPECTED_KERNEL_SHAPES.keys()
    assert {len(factor) for factor in jax.tree.leaves(tree["stack"]["Conv_0"])} == {3}
    chex.assert_trees_all_close(collapse_params(tree), mixed_params, atol=1e-5)


def test_default_selection_skips_stacked_1d_kernels(mixed_params):
    with pytest.warns(UserWarning, match="find_convolutions"):
        tree = factorize_params(mixed_params | {"image": {"kernel": KERNEL}})
    assert [path for path, layer in summarize(tree).items() if layer.method] == ["image/kernel"]


def test_summary_reports_skip_reasons(mixed_params):
    summary = summarize(mixed_params, "acnet", where=find_convolutions(MixedLinenModel(), SIGNAL, False))
    assert summary["volume/Conv_0/kernel"][1:3] == ("acnet", (2 + 3) * 16 + 3 * 4)
    assert "fewer than two axes" in summary["normed/kernel"].skipped
    assert summary["stack/MultiHeadAttention_0/query/kernel"].skipped == "its layer is not a convolution"
    assert "Dense_0/kernel" in str(summary).splitlines()[3]


def test_summary_statistics_match_reference():
    wide_params = {"kernel": nn.initializers.lecun_normal()(KEY, (3, 3, 128, 512))}
    assert summarize(wide_params, "tqrd")["kernel"].step_multiplier == pytest.approx(512 / 9, rel=0.02)
    tree = jax.tree.map(lambda factor: factor + 0.1, factorize_params({"kernel": KERNEL}, "tqrd"))
    q, r = (np.float64(factor).reshape(9, -1) for factor in jax.tree.leaves(tree))
    layer_summary = summarize(tree)["kernel"]
    assert layer_summary.extra_parameters == 81
    assert layer_summary.step_multiplier == pytest.approx((r**2).sum() / 9 + (q**2).sum() / 24, rel=0.03)
    assert layer_summary.conditions == pytest.approx({"q": np.linalg.cond(q), "r": np.linalg.cond(r)})


def test_unsupported_kernel_is_skipped_with_warning():
    tree = {"wide": {"kernel": KERNEL}, "point": {"kernel": KERNEL[:1, :1]}}
    with pytest.warns(UserWarning, match=r"point/kernel \(1, 1, 4, 6\), because its window has one tap"):
        factorized = factorize_params(tree, "doconv")
    assert factorized["point"]["kernel"] is tree["point"]["kernel"]
    assert "one tap" in summarize(factorized)["point/kernel"].skipped
    with pytest.warns(UserWarning, match="one tap"):
        variables = FactorizedConv(4, (1,), method="repvgg").init(KEY, SIGNAL)
    chex.assert_trees_all_equal(variables, nn.Conv(4, (1,)).init(KEY, SIGNAL))


def test_method_dict_assigns_methods_by_path():
    tree = {name: {"kernel": KERNEL} for name in ("stem", "body", "skip")}
    summary = summarize(factorize_params(tree, {"stem": "rsvd", "skip": "none", "": "doconv"}))
    assert [layer.method for layer in summary.values()] == ["doconv", None, "rsvd"]
    with pytest.warns(UserWarning, match="matches 'stme'"):
        factorize_params(tree, {"stme": "none", "": "lu"})


def test_stack_on_non_leading_axis_is_skipped():
    class ScannedConv(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Conv(4, 3)(x), None

    model = nn.scan(ScannedConv, variable_axes={"params": 1}, split_rngs={"params": True}, length=3)()
    params = jax.eval_shape(model.init, KEY, SIGNAL, None)
    (layer,) = summarize(params, "tqrd", where=find_convolutions(model, SIGNAL, None)).values()
    assert "nor a stack of that shape on leading axes" in layer.skipped


def test_registered_method_is_applied_and_validated(monkeypatch):
    monkeypatch.setitem(METHODS, "halves", None)  # unregisters the method at teardown
    halves_method = Method(
        lambda kernel, key: {"a": kernel / 2, "b": kernel / 2}, lambda factors: factors["a"] + factors["b"]
    )
    register_method("halves", halves_method)
    tree = factorize_params({"kernel": KERNEL}, "halves")
    np.testing.assert_array_equal(collapse_params(tree)["kernel"], KERNEL)
    assert summarize(tree)["kernel"].step_multiplier == pytest.approx(2)
    register_method("halves", halves_method._replace(compose=lambda factors: factors["a"][0]))
    with pytest.raises(ValueError, match="must return the kernel shape"):
        factorize_params({"kernel": KERNEL}, "halves")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: register_method("tqrd", METHODS["rsvd"]), "Choose a new name"),
        (lambda: factorize_params({"kernel": KERNEL}, "tqrd-2"), "unsupported size suffix"),
        (lambda: factorize_params({"kernel": KERNEL}, "expandnet-0"), "must be an integer"),
        (lambda: factorize_params({"kernel": KERNEL}, {"x": "docon"}), "Did you mean 'doconv'"),
        (lambda: find_convolutions(nn.Dense(2), SIGNAL), "no Conv"),
        (lambda: find_convolutions({"kernel": KERNEL}), "Linen or NNX module"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_kernel_stays_sharded_on_explicit_mesh():
    mesh = jax.make_mesh((jax.device_count(),), ("model",), (AxisType.Explicit,))
    sharding = NamedSharding(mesh, PartitionSpec(None, None, None, "model"))
    params, sgd = {"kernel": jax.device_put(KERNEL, sharding)}, factorize_optimizer(optax.sgd(0.1))
    with jax.set_mesh(mesh):
        tree = factorize_params(params)
        updates, _ = jax.jit(sgd.update)(params, sgd.init(params), params)
        assert tree["kernel"]["ovp_scaled_qr"]["kernel"].sharding.spec[-1] == "model"
        collapsed = jax.jit(collapse_params)(tree)
    assert collapsed["kernel"].sharding.spec == updates["kernel"].sharding.spec == sharding.spec
    np.testing.assert_allclose(collapsed["kernel"], KERNEL, atol=1e-5)


class MixedNnxModel(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Sequential(nnx.Conv(4, 4, 3, rngs=rngs), nnx.ConvTranspose(4, 4, 2, rngs=rngs))
        self.stack = nnx.vmap(lambda key: nnx.Conv(4, 4, 3, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def __call__(self, x):
        layers = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.attention(layers(self.first(x), self.stack))


def test_factorize_optimizer_trains_nnx_model():
    model = MixedNnxModel(nnx.Rngs(0))
    adam = factorize_optimizer(optax.adam(0.01), where=find_convolutions(model))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)

    @nnx.jit
    def apply_step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(SIGNAL) - 1).mean())(model)
        optimizer.update(model, grads)
        return loss

    losses = [apply_step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    factorized = factors_of(optimizer.opt_state)
    assert set(factorized) == {"first/layers/0/kernel", "first/layers/1/kernel", "stack/kernel"}
    np.testing.assert_allclose(
        collapse_params(factorized)["stack/kernel"], model.stack.kernel[...], atol=1e-5
    )
    assert summarize(factorized)["stack/kernel"].extra_parameters == 2 * 9


def test_update_average_accepts_nnx_state_with_random_keys():
    state = nnx.state(nnx.Sequential(nnx.Conv(4, 4, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    average = update_average(state, factorize_params(state, where="kernel"), 0.9, 1)
    np.testing.assert_allclose(
        average["layers"][0]["kernel"][...], state["layers"][0]["kernel"][...], atol=1e-5
    )


def test_factorize_params_round_trips_nnx_state():
    model = MixedNnxModel(nnx.Rngs(0))
    graph, state = nnx.split(model)
    tree = factorize_params(state, "lu", where=find_convolutions(model))
    assert sum(layer.method == "lu" for layer in summarize(tree).values()) == 3
    np.testing.assert_allclose(nnx.merge(graph, collapse_params(tree))(SIGNAL), model(SIGNAL), atol=1e-5)


def test_summary_of_complex_kernel_ignores_phase():
    expected, actual = (summarize({"kernel": phase * KERNEL}, "tqrd")["kernel"] for phase in (1, 1j))
    assert actual.step_multiplier == pytest.approx(expected.step_multiplier, rel=1e-4)
    assert actual.conditions == pytest.approx(expected.conditions, rel=1e-4)
