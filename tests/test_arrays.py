import numpy as np
import pytest

from jkv import arrays

# On either side of the size at which a CPU stops comparing all pairs.
pytestmark = pytest.mark.parametrize("size", [512, 513])


def test_repeated_ids_are_found_in_short_lists_and_long_ones(size):
    ids = np.random.default_rng(0).integers(-1, size, size, np.int32)
    ids[:2] = -1
    expected = np.array([x >= 0 and (ids == x).sum() > 1 for x in ids])
    assert arrays.repeated(ids).tolist() == expected.tolist()
    assert arrays.repeated(ids, ids + 1, ids).tolist() == (ids + expected).tolist()


def test_an_index_finds_its_run_among_empty_ones_and_those_out_of_range(size):
    starts = np.sort(np.random.default_rng(0).integers(-9, size + 9, size, np.int32))
    assert arrays.run_of(starts, size).tolist() == (np.searchsorted(starts, np.arange(size), "right") - 1).tolist()


def test_the_largest_value_goes_to_each_index(size):
    values, index = np.random.default_rng(0).integers(0, size + 9, (2, size), np.int32)
    assert arrays.largest_at(values, index, size).tolist() == [values[index == i].max(initial=0) for i in range(size)]
