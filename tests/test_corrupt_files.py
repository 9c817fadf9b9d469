"""Fuzz tests: a corrupt config or model file either loads or raises `InputError`."""

import random

import chex
import pytest

from ovp_jax import load_model
from ovp_jax.config import load_config
from ovp_jax.errors import InputError


def corrupt_bytes(content, seed, max_offset):
    """Applies one to three deletions, substitutions, insertions or duplications before `max_offset`."""
    rng, content = random.Random(seed), bytearray(content)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(max(1, min(max_offset, len(content))))
        replacement = rng.choice(
            [rng.randbytes(1), bytes([rng.choice(b'0129-e."[]{}=\n')]), content[offset : offset + 30], b""]
        )
        content[
            offset : rng.choice([offset, offset + 1, offset + 1, offset + 1, offset + 20, len(content)])
        ] = replacement
    return content


def test_corrupt_config_loads_or_raises_input_error(tmp_path):
    content, path, rejected_count = load_config("custom").to_toml().encode(), tmp_path / "a.toml", 0
    for seed in range(1000):
        path.write_bytes(corrupt_bytes(content, seed, len(content)))
        try:
            load_config(path)
        except InputError:
            rejected_count += 1
    assert 500 < rejected_count < 1000


@pytest.mark.parametrize("max_offset", [700, 6000, 10**9], ids=["description", "index", "anywhere"])
def test_corrupt_model_file_loads_unchanged_or_raises_input_error(max_offset, trained_run, tmp_path):
    content, path = (trained_run[0] / "model.safetensors").read_bytes(), tmp_path / "m.safetensors"
    original = load_model(trained_run[0])
    for seed in range(334):
        path.write_bytes(corrupt_bytes(content, seed, max_offset))
        try:
            model = load_model(path)
        except InputError:
            continue
        assert model.spec == original.spec
        chex.assert_trees_all_equal(model.variables, original.variables)
