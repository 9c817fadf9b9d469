import math

import jax
import jax.numpy as jnp
import pytest

from ovp_jax.errors import InputError
from ovp_jax.models import ConvNeXt, build_model


@pytest.mark.parametrize("name", ["mobilenetv2", "mobilenetv3_small", "efficientnet_b0"])
@pytest.mark.parametrize(("stem", "expected_stride"), [("small", 8), ("imagenet", 16)])
def test_stem_sets_total_stride_of_blocks(name, stem, expected_stride):
    block_specs = build_model(name, stem=stem).get_block_specs()
    assert math.prod(block_spec.stride for block_spec in block_specs.values()) == expected_stride


def test_width_rounds_channel_counts_as_timm():
    """The expected counts are those of timm's mobilenetv2_035, in which 11.2 is rounded up."""
    block_specs = build_model("mobilenetv2", width=0.35).get_block_specs()
    assert sorted({block_spec.features for block_spec in block_specs.values()}) == [8, 16, 24, 32, 56, 112]
    assert block_specs["C3_0"].features == 16


def test_convnext_minimum_image_size_depends_on_stem():
    model = ConvNeXt((1, 0, 0, 0), (8, 8, 8, 8), dtype=jnp.bfloat16)
    arguments = jax.random.key(0), jnp.zeros((2, 8, 8, 1))
    logits, _ = jax.eval_shape(model.init_with_output, *arguments)
    assert (logits.shape, logits.dtype) == ((2, 10), jnp.float32)
    with pytest.raises(ValueError, match="at least 32x32"):
        model.clone(stem="imagenet").init(*arguments)
    with pytest.raises(InputError, match="Unknown stem 'large'"):
        model.clone(stem="large")
