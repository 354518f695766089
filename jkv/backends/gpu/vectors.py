"""Eight vectors in registers, each on half a warp, for the work that is too small for the tensor cores."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import compat, registers
from jkv.backends.gpu.matrices import join
from jkv.basis import Basis
from jkv.calibration import Calibration
from jkv.encodings.rotation import Rotation, factors, signs
from jkv.format import DTYPES
from jkv.state.record import Part, Record

COUNT, LANES = 8, 16
VECTORS = plgpu.Layout.TILED(
    plgpu.Tiling(((COUNT, LANES), (2, LANES), (1,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
PER_VECTOR = VECTORS.reduce(1)


def padded(dim: int) -> int:
    return ceil_div(dim, LANES) * LANES


def iota(dim: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (COUNT, dim), axis, layout=VECTORS)


def places() -> Array:
    """The index of each vector."""
    return iota(LANES, 0).max(1)


def zeros(dim: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((COUNT, dim), jnp.float32), VECTORS)


def across(per_vector: Array, dim: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_vector, (COUNT, dim), (0,)), VECTORS)


def loadable(x: Array) -> Array:
    """In a dtype that a kernel can widen."""
    return x if x.dtype.name in DTYPES else x.astype(jnp.float32)


def load(ref: Any) -> Array:
    """`[8, dim]`, or `[8]` with a number for each vector."""
    return plgpu.load(ref, layout=VECTORS if len(ref.shape) == 2 else PER_VECTOR, optimized=False)


def repeated(ref: Any) -> Array:
    """One vector, eight times."""
    vector = plgpu.load(ref, layout=VECTORS.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (COUNT, len(vector)), (1,)), VECTORS)


def load_from(ref: Any, offset: Any) -> Array:
    """Eight rows of `ref` from a multiple of 8 on. Those past its end are some other row."""
    rows = ref.shape[0]
    if rows % COUNT == 0:
        return load(ref.at[pl.ds(jnp.minimum(offset, rows - COUNT), COUNT)])
    return gathered(lambda i: repeated(ref.at[i]), iota(ref.shape[1], 0), offset, rows)


def gathered(get: Callable[[Any], Array], place: Array, offset: Any, rows: int) -> Array:
    """`get(offset + i)` wherever `place` is `i`, as far as there are `rows`."""
    result = get(jnp.minimum(offset, rows - 1))
    for i in range(1, min(COUNT, rows)):
        result = jnp.where(place == i, get(jnp.minimum(offset + i, rows - 1)), result)
    return result


def line_layout(lanes: int) -> Any:
    """For a vector that every warp holds, on that many of its lanes."""
    spread = (*[plgpu.Replicated(32 // lanes)] * (lanes < 32), *[-2] * (lanes > 1))
    tiling = plgpu.Tiling(((lanes,), (1,)) if lanes > 1 else ((1,),))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=spread, vector_dim=-1)


def copy_line(source: Any, target: Any) -> None:
    """Copies, and casts, a run of any length."""
    line = plgpu.load(source, layout=line_layout(math.gcd(source.shape[0], 32)), optimized=False)
    compat.store(target, line.astype(target.dtype))


def rolled(x: Array, distance: int) -> Array:
    """With the element `i + distance` of each vector at `i`, and round the end.

    By shuffles: from shared memory Mosaic may load with `ldmatrix`, which faults at an offset of a few elements.
    """
    (whole, rest), lane = divmod(distance % x.shape[1], LANES), iota(x.shape[1], 1) & LANES - 1
    if not rest:
        return _rolled_by_registers(x, whole)
    x = registers.shuffled(x, (lane + rest) & LANES - 1, VECTORS)
    return jnp.where(lane < LANES - rest, _rolled_by_registers(x, whole), _rolled_by_registers(x, whole + 1))


def _rolled_by_registers(x: Array, count: int) -> Array:
    start = count * LANES % x.shape[1]
    return join([x[:, start:], x[:, :start]]) if start else x


def signs_for(record: Record) -> np.ndarray:
    """The input that `basis` needs."""
    return signs(max(part.dim for part in record.parts))


def basis(part: Part, calibration: Calibration | None, signs: Any, row: Any, head: Any) -> Basis:
    """From references to a cache's calibration and to `signs_for` its record."""
    own = part.calibration(calibration, lambda ref: repeated(ref.at[row, head, pl.ds(part.start, part.dim)]))
    if not part.format.encoding.rotated:
        return Basis(part.format)
    flips, (_, scale) = repeated(signs.at[pl.ds(0, part.dim)]), factors(part.dim)
    return Basis(part.format, own, Rotation(lambda x: _mixed(x * flips) * scale, lambda x: _mixed(x * scale) * flips))


def _mixed(x: Array) -> Array:
    """Times the rotation's matrix, which is symmetric without its signs: a reflection, then butterflies."""
    dim, (odd, _), element = x.shape[1], factors(x.shape[1]), iota(x.shape[1], 1)

    if odd > 1:
        x = _reflected(x, odd)
    for stage in range((dim // odd).bit_length() - 1):
        distance, is_first = odd << stage, div(element, odd) & (1 << stage) == 0
        if odd == 1 and distance < LANES:
            partner = registers.shuffled(x, (element & LANES - 1) ^ distance, VECTORS)
        else:
            partner = jnp.where(is_first, rolled(x, distance), rolled(x, -distance))
        x = partner + x * jnp.where(is_first, 1.0, -1.0)
    return x


def _reflected(x: Array, size: int) -> Array:
    """Within each run of `size` elements."""
    place = lax.rem(iota(x.shape[1], 1), size)

    def add(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, later, earlier = carry[0], rolled(carry[1], 1), rolled(carry[2], -1)
        return total + jnp.where(place + i < size, later, 0.0) + jnp.where(place >= i, earlier, 0.0), later, earlier

    return 2 * lax.fori_loop(1, size, add, (x, x, x))[0] - size * x
