"""A few vectors in registers, each on a warp or on half of one, for the work that is too small for the tensor cores."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import registers
from jkv.backends.gpu.matrices import join
from jkv.cache.record import Part, Record
from jkv.calibration.basis import Basis
from jkv.calibration.given import Calibration
from jkv.encodings.rotation import Rotation, factors, signs

WARP, WARPS = 32, 4


@dataclasses.dataclass(frozen=True)
class Vectors:
    """Arrays `[count, dim]`. Element `i` of a vector lies on its lane `i % lanes`."""

    count: int

    @classmethod
    def for_record(cls, record: Record, wanted: int) -> "Vectors":
        """Four where that is enough, since each thread then has half as many elements."""
        return cls(4 if wanted <= 4 and all(part.dim % WARP == 0 for part in record.parts) else 8)

    @property
    def lanes(self) -> int:
        return WARPS * WARP // self.count

    @property
    def layout(self) -> Any:
        if self.count == WARPS:
            tiling = plgpu.Tiling(((WARPS, WARP), (1,)))
            return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
        tiling = plgpu.Tiling(((self.count, self.lanes), (2, self.lanes), (1,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def padded(self, dim: int) -> int:
        return ceil_div(dim, self.lanes) * self.lanes

    def iota(self, dim: int, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.count, dim), axis, layout=self.layout)

    def places(self) -> Array:
        """The index of each vector."""
        return plgpu.broadcasted_iota(jnp.int32, (self.count,), 0, layout=self.layout.reduce(1))

    def zeros(self, *dim: int, dtype: Any = jnp.float32) -> Array:
        """Without a dim, one for each vector."""
        return plgpu.layout_cast(jnp.zeros((self.count, *dim), dtype), self.layout if dim else self.layout.reduce(1))

    def across(self, per_vector: Array, dim: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_vector, (self.count, dim), (0,)), self.layout)

    def load(self, ref: Any) -> Array:
        """`[count, dim]`, or `[count]` with a number for each vector."""
        return plgpu.load(ref, layout=self.layout if len(ref.shape) == 2 else self.layout.reduce(1), optimized=False)

    def repeated(self, ref: Any) -> Array:
        """One vector, in every place."""
        vector = plgpu.load(ref, layout=self.layout.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.count, len(vector)), (1,)), self.layout)

    def load_from(self, ref: Any, offset: Any, *, is_inside: bool = False) -> Array:
        """The rows of `ref` from `offset` on. Those past its end are some other row.

        The offset is a multiple of `count`, or with `is_inside` any that leaves as many rows as it can.
        """
        rows, dim = ref.shape
        if rows % self.count == 0 or (is_inside and rows > self.count):
            return self.load(ref.at[pl.ds(jnp.minimum(offset, rows - self.count), self.count)])
        return self.gathered(lambda i: self.repeated(ref.at[i]), self.iota(dim, 0), offset, rows)

    def gathered(self, get: Callable[[Any], Array], place: Array, offset: Any, rows: Any) -> Array:
        """`get(offset + i)` wherever `place` is `i`, as far as there are `rows`."""
        result = get(jnp.minimum(offset, rows - 1))
        for i in range(1, min(self.count, rows) if isinstance(rows, int) else self.count):
            result = jnp.where(place == i, get(jnp.minimum(offset + i, rows - 1)), result)
        return result

    def store_one(self, x: Array, shared: Any, target: Any) -> None:
        """The first of the vectors, by way of a `shared` buffer for them all."""
        registers.store(shared, x)
        copy_line(shared.at[0], target)

    def rolled(self, x: Array, distance: int) -> Array:
        """With the element `i + distance` of each vector at `i`, and round the end.

        By shuffles: from shared memory Mosaic may load with `ldmatrix`, which faults at an offset of a few elements.
        """
        dim = x.shape[1]
        (whole, rest), lane = divmod(distance % dim, self.lanes), self.iota(dim, 1) & self.lanes - 1

        def by_registers(x: Array, count: int) -> Array:
            return join([x[:, start:], x[:, :start]]) if (start := count * self.lanes % dim) else x

        if not rest:
            return by_registers(x, whole)
        x = registers.shuffled(x, lane + rest, self.lanes, self.layout)
        return jnp.where(lane < self.lanes - rest, by_registers(x, whole), by_registers(x, whole + 1))

    def basis(self, part: Part, calibration: Calibration | None, signs: Any, row: Any, head: Any) -> Basis:
        """From references to a cache's calibration and to `signs_for` its record."""
        own = part.calibration(calibration, lambda ref: self.repeated(ref.at[row, head, pl.ds(part.start, part.dim)]))
        if not part.format.encoding.rotated:
            return Basis(part.format)
        flips, (_, scale) = self.repeated(signs.at[pl.ds(0, part.dim)]), factors(part.dim)
        rotation = Rotation(lambda x: self._mixed(x * flips) * scale, lambda x: self._mixed(x * scale) * flips)
        return Basis(part.format, own, rotation)

    def _mixed(self, x: Array) -> Array:
        """Times the rotation's matrix, which is symmetric without its signs: a reflection, then butterflies."""
        dim, (odd, _), element = x.shape[1], factors(x.shape[1]), self.iota(x.shape[1], 1)
        if odd > 1:
            x = self._reflected(x, odd)
        for stage in range((dim // odd).bit_length() - 1):
            distance, is_first = odd << stage, div(element, odd) & (1 << stage) == 0
            if odd == 1 and distance < self.lanes:
                partner = registers.shuffled(x, (element & self.lanes - 1) ^ distance, self.lanes, self.layout)
            else:
                partner = jnp.where(is_first, self.rolled(x, distance), self.rolled(x, -distance))
            x = partner + x * jnp.where(is_first, 1.0, -1.0)
        return x

    def _reflected(self, x: Array, size: int) -> Array:
        """Within each run of `size` elements."""
        place = lax.rem(self.iota(x.shape[1], 1), size)

        def add(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            later, earlier = self.rolled(carry[1], 1), self.rolled(carry[2], -1)
            total = carry[0] + jnp.where(place + i < size, later, 0.0) + jnp.where(place >= i, earlier, 0.0)
            return total, later, earlier

        return 2 * lax.fori_loop(1, size, add, (x, x, x))[0] - size * x


def signs_for(record: Record) -> np.ndarray:
    """The input that `basis` needs, as long as a key or a value."""
    return signs(max(sum(part.dim for part in record.scored), record.values.dim))


def line_layout(lanes: int) -> Any:
    """For a vector that every warp holds, on that many of its lanes."""
    spread = (*[plgpu.Replicated(WARP // lanes)] * (lanes < WARP), *[-2] * (lanes > 1))
    tiling = plgpu.Tiling(((lanes,), (1,)) if lanes > 1 else ((1,),))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(WARPS),), lane_dims=spread, vector_dim=-1)


def copy_line(source: Any, target: Any, change: Callable[[Array], Array] = lambda x: x) -> None:
    """Copies, and casts, a run of any length."""
    line = plgpu.load(source, layout=line_layout(math.gcd(source.shape[0], WARP)), optimized=False)
    registers.store(target, change(line).astype(target.dtype))


def either(condition: Array, chosen: Array, other: Array) -> Array:
    """Mosaic does not broadcast a scalar condition by itself."""
    return lax.select(jnp.broadcast_to(condition.astype(jnp.int32), chosen.shape) != 0, chosen, other)
