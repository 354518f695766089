import numpy as np
import pytest

from jkv import arrays


@pytest.mark.parametrize("size", [arrays._FEW, arrays._FEW + 1])
def test_repeated_ids_are_found_in_short_lists_and_long_ones(size):
    ids = np.random.default_rng(0).integers(-1, size, size, np.int32)
    ids[:2] = -1
    assert arrays.repeated(ids).tolist() == [x >= 0 and (ids == x).sum() > 1 for x in ids]
