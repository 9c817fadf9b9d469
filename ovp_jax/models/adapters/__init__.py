"""The interface through which training and serving call a built-in or user-defined model."""

from ovp_jax.models.adapters.base import ModelAdapter
from ovp_jax.models.adapters.factory import FactoryAdapter
from ovp_jax.models.adapters.network import NetworkAdapter

__all__ = ["FactoryAdapter", "ModelAdapter", "NetworkAdapter"]
