"""Tests that training matches PyTorch's, given the same weights, batches and hyperparameters."""

import re

import chex
import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from ovp_jax import collapse_params, factorize_params, grouped_sgd
from ovp_jax.models import MODELS, build_model
from ovp_jax.optim.optimizers import OPTIMIZERS, OptimizerSettings

torch = pytest.importorskip("torch")
torch_models = pytest.importorskip("torch_models")
torch_optimizers = pytest.importorskip("torch_optimizers")


def convert_torch_weights(torch_model, template):
    """Converts the weights of `torch_model` to variables like `template`, matching layers by order."""

    def get_natural_sort_key(path):
        return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", "/".join(path))]

    layers = sorted(
        {path[:-1] for path in traverse_util.flatten_dict(template["params"])}, key=get_natural_sort_key
    )
    flat_variables = {}
    for name, layer_type in [
        ("Conv", torch.nn.Conv2d),
        ("BatchNorm", torch.nn.BatchNorm2d),
        ("Dense", torch.nn.Linear),
    ]:
        torch_layers = [module for module in torch_model.modules() if isinstance(module, layer_type)]
        for path, module in zip(
            [path for path in layers if path[-1].startswith(name)], torch_layers, strict=True
        ):
            if name == "BatchNorm":
                flat_variables[("params", *path, "scale")] = module.weight
                flat_variables[("batch_stats", *path, "mean")] = module.running_mean
                flat_variables[("batch_stats", *path, "var")] = module.running_var
            else:
                flat_variables[("params", *path, "kernel")] = module.weight.movedim((0, 1), (-1, -2))
            if module.bias is not None:
                flat_variables[("params", *path, "bias")] = module.bias
    return traverse_util.unflatten_dict(
        {path: value.detach().float().numpy().copy() for path, value in flat_variables.items()}
    )


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith(("vgg", "resnet"))])
def test_parameter_shapes_match_pytorch(name):
    template = jax.eval_shape(build_model(name, width=0.25).init, jax.random.key(0), np.ones((1, 32, 32, 3)))
    chex.assert_trees_all_equal_shapes(
        convert_torch_weights(torch_models.build_model(name, 0.25), template), template
    )


@pytest.mark.parametrize(
    ("name", "method", "step_count"),
    [
        ("vgg11", "tqrd", 3),
        pytest.param("vgg13", "none", 3, marks=pytest.mark.slow),
        ("resnet9", "tqrd", 2),
        pytest.param("resnet18", "rsvd", 3, marks=pytest.mark.slow),
        pytest.param("resnet50", "none", 1, marks=pytest.mark.slow),
    ],
)
def test_training_steps_match_pytorch(name, method, step_count):
    rng = np.random.default_rng(0)
    images, labels = rng.normal(size=(step_count, 32, 32, 32, 3)).astype(np.float32), np.arange(32) % 10
    model = build_model(name, width=0.125, method=method, **({"dropout": False} if "vgg" in name else {}))
    template = jax.eval_shape(model.clone(method="none").init, jax.random.key(0), images[0])
    torch.manual_seed(0)
    torch_model = torch_models.build_model(name, 0.125, dropout=0).double()
    initial_variables = convert_torch_weights(torch_model, template)
    params = (
        initial_variables["params"]
        if method == "none"
        else jax.jit(lambda p: factorize_params(p, method))(initial_variables["params"])
    )
    sgd = grouped_sgd(weight_decay=0.1)
    torch_sgd = torch_optimizers.create_grouped_sgd(
        torch_models.factorize_model(torch_model, method), weight_decay=0.1
    )

    @jax.jit
    def apply_step(params, batch_stats, state, images):
        def compute_loss(params):
            logits, updated = model.apply(
                {"params": params, "batch_stats": batch_stats}, images, True, mutable=True
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated[
                "batch_stats"
            ]

        (loss, batch_stats), grads = jax.value_and_grad(compute_loss, has_aux=True)(params)
        updates, state = sgd.update(grads, state, params)
        return loss, (optax.apply_updates(params, updates), batch_stats, state)

    carry = (params, initial_variables["batch_stats"], jax.jit(sgd.init)(params))
    for batch in images:
        loss, carry = apply_step(*carry, batch)
        torch_loss = torch.nn.functional.cross_entropy(
            torch_model(torch.tensor(batch).double().movedim(3, 1)), torch.tensor(labels)
        )
        torch_sgd.zero_grad()
        torch_loss.backward()
        torch_sgd.step()
        assert loss == pytest.approx(torch_loss.item(), rel=1e-3)

    actual_variables = {"params": jax.jit(collapse_params)(carry[0]), "batch_stats": carry[1]}
    expected_variables = convert_torch_weights(torch_model, template)
    chex.assert_trees_all_close(
        actual_variables["batch_stats"], expected_variables["batch_stats"], rtol=1e-3, atol=1e-3
    )
    # The tolerance is relative to each array's update: a rounding error that flips one ReLU changes it by 1%.
    for (path, actual), expected, initial in zip(
        jax.tree.leaves_with_path(actual_variables),
        *map(jax.tree.leaves, (expected_variables, initial_variables)),
        strict=True,
    ):
        assert np.linalg.norm(actual - expected) <= 0.05 * np.linalg.norm(expected - initial) + 1e-6, path


@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (3, 3, 1, 16)])
def test_first_muon_step_matches_pytorch(shape):
    def convert_kernel(array):
        return torch.tensor(array).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    kernel, gradient = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    torch_kernel = torch.nn.Parameter(convert_kernel(kernel))
    torch_kernel.grad = convert_kernel(gradient)
    torch_optimizers.Muon([torch_kernel], learning_rate=0.5, weight_decay=0.2).step()

    schedule, params = optax.constant_schedule(0.5), {"kernel": kernel}
    settings = OptimizerSettings((), schedule, schedule, 0.2, None, 0, 0.9, True, "factors")
    optimizer = OPTIMIZERS["muon"].create(settings)
    updates, _ = optimizer.update({"kernel": gradient}, optimizer.init(params), params)
    expected = torch_kernel.detach().permute(2, 3, 1, 0).numpy()
    np.testing.assert_allclose(kernel + updates["kernel"], expected, atol=1e-4)
