import jax
import numpy as np
import pytest

from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.serving import Model, ModelSpec


@pytest.fixture(scope="session")
def create_random_model():
    """Returns a factory of models whose arrays, including BatchNorm's, are far from their initial values."""

    def create_model(
        name, stem="small", image_shape=(28, 28, 1), channels=None, width=0.0625, crop_fraction=1
    ):
        channels = channels or image_shape[-1]
        preprocessing = Preprocessing(
            image_shape=image_shape,
            mean=np.arange(channels) + 99.0,
            std=[70] * channels,
            crop_fraction=crop_fraction,
        )
        spec = ModelSpec(
            model=name, width=width, stem=stem, class_names=("a", "b", "犬"), preparation=preprocessing
        )
        rng = np.random.default_rng(0)

        def sample_array(path, leaf):
            if path[-1].key in ("var", "scale"):
                return np.float32(rng.uniform(0.5, 1.5, leaf.shape))
            return np.float32(
                rng.normal(size=leaf.shape) / (np.prod(leaf.shape[:-1]) ** 0.5 if leaf.ndim > 1 else 5)
            )

        return Model(
            spec,
            jax.tree.map_with_path(sample_array, spec.create_adapter().get_variable_shapes()),
        )

    return create_model
