from dataclasses import replace

import numpy as np
import pytest

from ovp_jax.data import Dataset, Split
from ovp_jax.errors import InputError


def make_indexed_split(class_sizes):
    """Returns a split sorted by class, as files often are. Each image is one pixel that holds its index."""
    labels = np.repeat(np.arange(len(class_sizes), dtype=np.int32), class_sizes)
    return Split(np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1, 1), labels)


def get_indices(split):
    return split.images.ravel().tolist()


def test_subset_is_deterministic_random_and_nested():
    split = make_indexed_split([100, 100])
    small, large = split.subset(5), split.subset(50)
    # Pinned, since resumed runs must select the same images.
    assert get_indices(small) == [37, 86, 103, 126, 145]
    assert set(get_indices(small)) < set(get_indices(large))
    assert 15 < large.labels.sum() < 35
    np.testing.assert_array_equal(large.labels, split.labels[get_indices(large)])


@pytest.mark.parametrize("count", [None, 10, 11])
def test_subset_with_large_count_returns_all_images(count):
    assert get_indices(make_indexed_split([5, 5]).subset(count)) == list(range(10))


def test_hold_out_is_deterministic_and_stratified():
    split = make_indexed_split([100, 50, 10])
    rest, held_out = split.hold_out(0.2)
    assert np.bincount(held_out.labels).tolist() == [20, 10, 2]
    assert sorted(get_indices(rest) + get_indices(held_out)) == get_indices(split)
    assert get_indices(held_out) == get_indices(split.hold_out(0.2)[1])
    assert get_indices(held_out)[:20] != list(range(20))
    np.testing.assert_array_equal(held_out.labels, split.labels[get_indices(held_out)])


def test_hold_out_keeps_one_training_image_per_class():
    assert make_indexed_split([1, 2, 10]).hold_out(0.9)[0].labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("method", "argument"), [("subset", 0), ("hold_out", 0), ("hold_out", 1), ("hold_out", 0.01)]
)
def test_empty_selection_is_rejected(method, argument):
    with pytest.raises(InputError):
        getattr(make_indexed_split([5, 5]), method)(argument)


def test_fingerprint_depends_on_content():
    split = make_indexed_split([2, 2])
    data = Dataset(split, split, ("a", "b"))
    variants = [
        data,
        replace(data, class_names=("a", "c")),
        replace(data, validation=split),
        replace(data, validation=replace(split, pixels=split.images + 1)),
        replace(data, train=split.subset(3)),
        replace(data, train=replace(split, pixels=split.images + 1)),
        replace(data, test=replace(split, pixels=split.images[::-1])),
        replace(data, train=replace(split, labels=1 - split.labels)),
        replace(data, test=replace(split, labels=1 - split.labels)),
    ]
    assert len({variant.fingerprint() for variant in variants}) == len(variants)
    assert (
        Dataset(make_indexed_split([2, 2]), make_indexed_split([2, 2]), ("a", "b")).fingerprint()
        == data.fingerprint()
    )
