"""The few images that --limit takes stand for the whole set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_robust.data import Pool

SHUFFLED = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 100))


def pool_of(labels):
    return Pool.of(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)


@given(st.integers(0, 1000), st.integers(2, 300), st.integers(1, 999))
def test_a_shuffled_set_gives_its_first_rows(seed, classes, count):
    labels = np.random.default_rng(seed).zipf(1.5, 1000) % classes
    assert pool_of(labels).sample_rows(count).tolist() == list(range(count))


@given(st.lists(st.integers(2, 80), min_size=2, max_size=6), st.floats(0.01, 0.99))
def test_a_sorted_set_gives_each_class_its_share(sizes, share):
    labels = np.repeat(np.arange(len(sizes))[::-1], sizes)
    count = max(int(share * len(labels)), 1)
    rows = pool_of(labels).sample_rows(count)
    assert len(set(rows)) == count
    found = np.bincount(labels[rows], minlength=len(sizes))[::-1]
    np.testing.assert_allclose(found, np.array(sizes) * count / len(labels), atol=1.5)


@pytest.mark.parametrize(
    "key", [SHUFFLED != 1, SHUFFLED == 9, SHUFFLED + 10 * (np.arange(1000) % 4), SHUFFLED // 5]
)
def test_a_partly_sorted_set_does_too(key):
    pool = pool_of(SHUFFLED[np.argsort(key, kind="stable")])
    assert np.bincount(pool.first(30).labels).tolist() == [3] * 10
    assert pool.head(30).labels.tolist() == pool.labels[:30].tolist()
