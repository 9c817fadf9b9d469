"""Writes the CIFAR-10 subset of the `auto` studies to cifar10-10k.npz, in the working directory.

python benchmarks/auto_data.py CIFAR10
"""

import argparse

import numpy as np

from ovp_jax.data import load_dataset

TRAIN_COUNT, VALIDATION_COUNT = 10_000, 20_000


def write_subset(source: str) -> None:
    data = load_dataset(source)
    indices = np.random.default_rng(0).permutation(len(data.train))
    train, validation, _ = np.split(indices, [TRAIN_COUNT, TRAIN_COUNT + VALIDATION_COUNT])
    np.savez(
        "cifar10-10k.npz",
        x_train=data.train.images[train],
        y_train=data.train.labels[train],
        x_val=data.train.images[validation],
        y_val=data.train.labels[validation],
        x_test=data.test.images,
        y_test=data.test.labels,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="cifar10, or a directory of its images.")
    write_subset(parser.parse_args().source)
