"""Optimizers, weight decay, weight averaging and optimizer state transfer for factorized kernels."""

from ovp_jax.optim.factorized_optimizer import factorize_optimizer, factors_of
from ovp_jax.optim.moving_average import update_average
from ovp_jax.optim.sgd import grouped_sgd
from ovp_jax.optim.state_transfer import carry_over
from ovp_jax.optim.weight_decay import add_decayed_kernels

__all__ = [
    "add_decayed_kernels",
    "carry_over",
    "factorize_optimizer",
    "factors_of",
    "grouped_sgd",
    "update_average",
]
