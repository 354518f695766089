"""Moves tiles between global memory, shared memory and registers `[tokens, dim]`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.backends.gpu import compat
from jkv.encodings.base import Encoded
from jkv.state.record import Field, Part, Record

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
# A matrix in registers has a multiple of this many rows, and of this many columns.
ROWS, COLUMNS = 64, 8


def kernel(body: Callable[..., None], name: str, grid: dict[str, int], **options: Any) -> Callable[..., Any]:
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=False)
    return plgpu.kernel(
        body, grid=tuple(grid.values()), grid_names=tuple(grid), kernel_name=name, compiler_params=parameters, **options
    )


def iota(shape: tuple[int, int], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def across(per_row: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (len(per_row), columns), (0,)), MATRIX)


def down(per_column: Array, rows: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, (rows, len(per_column)), (1,)), MATRIX)


def join(blocks: list[Array]) -> Array:
    return jnp.concatenate(blocks, 1) if len(blocks) > 1 else blocks[0]


def as_rows(codes: Array) -> Array:
    """Given a record axis, Mosaic tiles its copies by 8 words, whether or not 8 divides the record."""
    return codes.reshape(-1, codes.shape[-1])


def _pieces(record: Record) -> list[slice]:
    """The runs of a record's rows that get a buffer each: every field, then the scales."""
    pieces = [field.rows for part in record.parts for field in part.fields]
    return pieces + [slice(pieces[-1].stop, record.words)] * (pieces[-1].stop < record.words)


def buffers(record: Record, tokens: int, *stages: int) -> list[Any]:
    return [plgpu.SMEM((*stages, rows.stop - rows.start, tokens), jnp.int32) for rows in _pieces(record)]


def barrier(record: Record, stages: int = 1, extra: int = 0) -> Any:
    return plgpu.Barrier(num_arrivals=len(_pieces(record)) + extra, num_barriers=stages)


@dataclasses.dataclass
class SharedTile:
    """Some lanes of one head's tile, in shared memory."""

    record: Record
    refs: list[Any]

    @property
    def tokens(self) -> int:
        return self.refs[0].shape[1]

    def _windows(self, codes: Any, index: Any, lane: Any) -> Iterator[tuple[Any, Any]]:
        """Each buffer, and its place in `as_rows(codes)`. `index` is `tile * heads + head`."""
        for rows, ref in zip(_pieces(self.record), self.refs):
            first = index * self.record.words + rows.start
            yield ref, codes.at[pl.ds(first, rows.stop - rows.start), pl.ds(lane, self.tokens)]

    def fetch(self, codes: Any, index: Any, lane: Any, barrier: Any) -> None:
        for ref, window in self._windows(codes, index, lane):
            plgpu.copy_gmem_to_smem(window, ref, barrier)

    def flush(self, codes: Any, index: Any, lane: Any) -> None:
        plgpu.commit_smem()
        for ref, window in self._windows(codes, index, lane):
            plgpu.copy_smem_to_gmem(ref, window)
        plgpu.wait_smem_to_gmem(0)

    def _find(self, row: int) -> tuple[Any, int]:
        pieces = zip(_pieces(self.record), self.refs)
        return next((ref, row - rows.start) for rows, ref in pieces if row < rows.stop)

    def row(self, index: int) -> Array:
        ref, row = self._find(index)
        return plgpu.load(ref.at[row], layout=PER_ROW, optimized=False)

    def set_row(self, index: int, words: Array, fresh: Array) -> None:
        ref, row = self._find(index)
        compat.store(ref.at[row], jnp.where(fresh, words, self.row(index)))

    def _words(self, field: Field) -> Array:
        ref = self._find(field.row)[0].transpose((1, 0))
        return plgpu.layout_cast(plgpu.load(ref, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False), MATRIX)

    def load(self, part: Part, live: Array | None = None) -> Encoded:
        """Codes `[tokens, dim]` and scales, zero for the tokens that are not `live`."""

        def row(index: int) -> Array:
            return self.row(index) if live is None else jnp.where(live != 0, self.row(index), 0)

        def unpack(field: Field) -> Array:
            if field.words % COLUMNS:
                return self._unpack_narrow(field, functools.cache(row))
            words = self._words(field)
            words = words if live is None else words & across(-live, field.words)
            return join([field.extract(words, plane) for plane in range(field.planes)])[:, : field.dim]

        return part.load(unpack, row)

    def _unpack_narrow(self, field: Field, row: Callable[[int], Array]) -> Array:
        """Words that fill no whole block of columns are loaded row by row, and selected into place."""
        column = iota((self.tokens, COLUMNS), 1)

        @functools.cache
        def words(first: int) -> Array:
            block = across(row(field.row + first), COLUMNS)
            for i in range(1, min(COLUMNS, field.words)):
                word = across(row(field.row + (first + i) % field.words), COLUMNS)
                block = jnp.where(lax.rem(column, field.words) == i, word, block)
            return block

        starts = (divmod(element, field.words) for element in range(0, field.dim, COLUMNS))
        return join([field.extract(words(word), plane + lax.div(column + word, field.words)) for plane, word in starts])

    def store(self, field: Field, codes: Array, fresh: Array) -> None:
        """Packs codes `[tokens, dim]` over the words of the `fresh` tokens."""
        width = math.lcm(field.words, COLUMNS)
        column = iota((self.tokens, width), 1)
        if missing := -field.dim % width:
            codes = join([codes, iota((self.tokens, missing), 1) * 0])
        plane = 0 if width == field.words else lax.div(column, field.words)
        starts = range(0, field.dim, width)
        words = functools.reduce(
            operator.or_, (field.deposit(codes[:, i : i + width], plane + i // field.words) for i in starts)
        )
        if width == field.words:
            words = jnp.where(across(fresh, width) != 0, words, self._words(field))
            ref = self._find(field.row)[0].transpose((1, 0))
            compat.store(ref, plgpu.layout_cast(words, plgpu.Layout.WGMMA_TRANSPOSED))
            return
        for i in range(field.words):
            # The columns of one word have no bit in common, so their sum is their union.
            self.set_row(field.row + i, jnp.where(lax.rem(column, field.words) == i, words, 0).sum(1), fresh != 0)
