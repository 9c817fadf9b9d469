"""Two small classifiers to pass as --model. Neither refers to ovp_jax.

python -m ovp_jax.train --config quickstart --model examples/own_model.py:LinenNet
python -m ovp_jax.study --config compare --recipe quickstart --model examples/own_model.py:NnxNet
"""

import jax
from flax import linen as nn
from flax import nnx


class LinenNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for index, features in enumerate((16, 32, 64)):
            x = nn.Conv(features, (3, 3), strides=2, use_bias=False, name=f"conv{index}")(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(x.shape[0], -1))
        return nn.Dense(self.num_classes, name="head")(x)


class NnxNet(nnx.Module):
    def __init__(self, num_classes: int, in_channels: int, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List(
            nnx.Sequential(
                nnx.Conv(inputs, outputs, (3, 3), strides=2, use_bias=False, rngs=rngs),
                nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs),
                nnx.relu,
            )
            for inputs, outputs in ((in_channels, 16), (16, 32), (32, 64))
        )
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(x.mean(axis=(1, 2))))
