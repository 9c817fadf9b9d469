"""Tests each method's initial factors against its paper, or against the documented deviation from it."""

import jax
import numpy as np
import scipy.linalg

from ovp_jax import factorize_params

KERNEL = np.random.default_rng(0).normal(size=(3, 2, 5, 7)).astype(np.float32)
MATRIX = KERNEL.astype(np.float64).reshape(6, 35).T


def compute_factors(method, kernel=KERNEL):
    (stored,) = factorize_params({"kernel": kernel}, method)["kernel"].values()
    return jax.tree.map(np.float64, stored)


def test_tqrd_matches_thin_qr():
    q, r = (factor.reshape(6, -1) for factor in compute_factors("tqrd").values())
    np.testing.assert_allclose(q @ q.T, np.eye(6), atol=1e-5)
    np.testing.assert_allclose(abs(r), abs(np.linalg.qr(MATRIX).R), atol=1e-4)


def test_rsvd_matches_reduced_svd():
    s, u, _ = (factor.reshape(6, -1) for factor in compute_factors("rsvd").values())
    np.testing.assert_allclose(u @ u.T, np.eye(6), atol=1e-5)
    np.testing.assert_allclose(s, np.diag(np.linalg.svdvals(MATRIX)), atol=1e-4)


def test_lu_matches_pivoted_lu_with_unit_norm_columns():
    lower, _ = scipy.linalg.lu(MATRIX, permute_l=True)
    np.testing.assert_allclose(
        compute_factors("lu")["l"].reshape(6, 35).T, lower / np.linalg.norm(lower, axis=0), atol=1e-5
    )


def test_doconv_offset_from_identity_is_initially_zero():
    assert not compute_factors("doconv")["d"].any()


def test_spectral_factor_norms_are_square_roots_of_singular_values():
    singular_values = np.linalg.svdvals(KERNEL.transpose(0, 2, 1, 3).reshape(15, 14))
    for method, rank in [("spectral", 14), ("spectral-3", 3)]:
        factors = compute_factors(method)
        np.testing.assert_allclose((factors["u"] ** 2).sum((0, 1)), singular_values[:rank], rtol=1e-4)
        np.testing.assert_allclose((factors["v"] ** 2).sum((0, 2)), singular_values[:rank], rtol=1e-4)
        assert ("rest" in factors) == (rank == 3)


def test_expandnet_inner_factor_has_full_rank():
    factors = compute_factors("expandnet")
    assert factors["w"].shape == (3, 2, 20, 28)
    assert np.linalg.matrix_rank((factors["w"] @ factors["b"]).swapaxes(2, 3).reshape(-1, 20), tol=1e-3) == 20


def test_branch_factor_names_and_shapes():
    assert compute_factors("acnet")["bar0"].shape == (3, 1, 5, 7)
    assert compute_factors("orepa-2")["sequence"].shape == (6, 2, 7)
    assert "identity" not in compute_factors("repvgg")
    assert "identity" in compute_factors("repvgg", KERNEL[..., :5])
