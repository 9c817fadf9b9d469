import jax
import numpy as np
import pytest

from ovp_jax import ops
from ovp_jax.errors import InputError


def test_use_platform_is_part_of_jit_cache_key():
    transpose, images = jax.jit(ops.to_native_layout), np.zeros((1, 2, 3, 4))
    for platform, shape in [("cpu", (2, 3, 1, 4)), ("gpu", (1, 2, 3, 4)), ("cpu", (2, 3, 1, 4))]:
        with ops.use_platform(platform):
            assert transpose(images).shape == shape


def test_use_platform_rejects_unknown_platform():
    with pytest.raises(InputError, match="Did you mean 'portable'"):
        ops.use_platform("portible")
