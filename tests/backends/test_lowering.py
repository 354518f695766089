"""The interpreters accept kernels that do not lower, and which do depends on their shapes and options."""

import pytest

from benchmarks.chips import as_default
from tests.backends.spread import Case
from tests.support import HAS_GPU_KERNELS, slow


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 18))])
def test_a_spread_of_calls_lowers_for_a_tpu(seed):
    assert "@tpu_custom_call" in Case.of(seed).traced("tpu").lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.skipif(not HAS_GPU_KERNELS, reason="the GPU kernels need jax 0.11.2")
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 18))])
def test_a_spread_of_calls_lowers_for_a_gpu(seed):
    with as_default("a100" if seed % 4 == 3 else "h100"):
        assert "@mosaic_gpu" in Case.of(seed).traced("gpu").lower(lowering_platforms=("cuda",)).as_text()
