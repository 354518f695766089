"""Eight vectors in registers, each on half a warp, for the work that is too small for the tensor cores."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import chip, compat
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


def iota(dim: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (COUNT, dim), axis, layout=VECTORS)


def zeros(dim: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((COUNT, dim), jnp.float32), VECTORS)


def across(per_vector: Array, dim: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_vector, (COUNT, dim), (0,)), VECTORS)


def loadable(x: Array) -> Array:
    """In a dtype that `load_from` can widen."""
    return x if x.dtype.name in DTYPES else x.astype(jnp.float32)


def load(ref: Any) -> Array:
    """`[8, dim]`, or `[8]` with a number for each vector."""
    return plgpu.load(ref, layout=VECTORS if len(ref.shape) == 2 else PER_VECTOR, optimized=False)


def repeated(ref: Any) -> Array:
    """One vector, eight times."""
    vector = plgpu.load(ref, layout=VECTORS.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (COUNT, len(vector)), (1,)), VECTORS)


def load_from(ref: Any, offset: Any) -> Array:
    """In float32, eight rows of `ref` from a multiple of 8 on. Those past its end are some other row."""
    rows = ref.shape[0]
    if rows % COUNT == 0:
        return load(ref.at[pl.ds(jnp.minimum(offset, rows - COUNT), COUNT)]).astype(jnp.float32)
    return gathered(lambda i: repeated(ref.at[i]).astype(jnp.float32), iota(ref.shape[1], 0), offset, rows)


def gathered(get: Callable[[Any], Array], place: Array, offset: Any, rows: int) -> Array:
    """`get(offset + i)` wherever `place` is `i`, as far as there are `rows`."""
    result = get(jnp.minimum(offset, rows - 1))
    for i in range(1, min(COUNT, rows)):
        result = jnp.where(place == i, get(jnp.minimum(offset + i, rows - 1)), result)
    return result


def copy_line(source: Any, target: Any) -> None:
    """Copies, and casts, a run of any length."""
    lanes = math.gcd(source.shape[0], 32)
    spread = (*[plgpu.Replicated(32 // lanes)] * (lanes < 32), *[-2] * (lanes > 1))
    tiling = plgpu.Tiling(((lanes,), (1,)) if lanes > 1 else ((1,),))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=spread, vector_dim=-1)
    compat.store(target, plgpu.load(source, layout=layout, optimized=False).astype(target.dtype))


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

    def stages(shared: Any) -> Array:
        def neighbours(x: Array) -> Callable[[Any], Array]:
            """What lies beyond either end is never selected."""
            compat.store(shared.at[:, pl.ds(dim // 2, dim)], x)
            return lambda distance: load(shared.at[:, pl.ds(dim // 2 + distance, dim)])

        def reflected(x: Array) -> Array:
            at, place = neighbours(x), lax.rem(element, odd)

            def add(i: Array, total: Array) -> Array:
                return total + jnp.where((place >= -i) & (place < odd - i), at(i), 0.0)

            return 2 * lax.fori_loop(1 - odd, odd, add, zeros(dim)) - odd * x

        def butterfly(i: Array, x: Array) -> Array:
            at, distance = neighbours(x), odd << i
            return jnp.where(group & (1 << i) == 0, x + at(distance), at(-distance) - x)

        group = lax.div(element, odd)
        return lax.fori_loop(0, (dim // odd).bit_length() - 1, butterfly, x if odd == 1 else reflected(x))

    return chip.with_shared(stages, (COUNT, 2 * dim), jnp.float32)
