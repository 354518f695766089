"""What every kernel starts from: references to a storage and a call, and one segment and head of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkv.arrays import div
from jkv.backends.base import loadable
from jkv.backends.gpu.matrices import ROWS, join
from jkv.backends.gpu.tiles import as_rows
from jkv.backends.gpu.vectors import Vectors, signs_for
from jkv.backends.interface import Call, Segments, Sight
from jkv.backends.watch import teaches
from jkv.cache import exact
from jkv.cache.addressing import Row
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts
from jkv.cache.storage import Storage
from jkv.encodings import floats
from jkv.spec.basis import Basis
from jkv.spec.format import rounded


@dataclasses.dataclass(frozen=True)
class Refs:
    """The kernels close over these. Each gets only those that it uses, and what it writes is written in place."""

    storage: Storage  # with the codes `as_rows`, and the buffers `by_owner`
    call: Call  # with queries `[tokens, heads, group, dim]`, and a depth for each of a head's queries
    signs: Any
    heads: int
    teaches: bool
    takes: Callable[[Array], Array] = lambda sizes: sizes > 0  # which segments; the others count as empty

    @classmethod
    def of(cls, storage: Storage, call: Call) -> "Refs":
        heads, own = storage.heads, dataclasses.replace(call, tokens=jax.tree.map(loadable, call.tokens), mask=None)
        if call.width:  # the kernels work these out, which saves a launch
            own = own.having(starts=None)
        if call.q is not None:
            q = loadable(call.q).reshape(len(call.q), heads, -1, call.q.shape[-1])
            options = jax.tree.map(jnp.atleast_1d, call.options._replace(softcap=call.options.usable_softcap))
            depths = (
                None if call.depths is None or call.width == 1 else jnp.pad(call.depths.repeat(q.shape[2]), (0, ROWS))
            )
            own = dataclasses.replace(own, q=q, options=options, depths=depths)
        laid_out = storage._replace(codes=as_rows(storage.codes), buffers=exact.by_owner(storage.buffers))
        laid_out, own, signs = jax.tree.map(jax.new_ref, (laid_out, own, jnp.asarray(signs_for(storage.layout.record))))
        return cls(laid_out, own, signs, heads, teaches(storage.layout, call, heads))

    def frozen(self, like: Storage) -> Storage:
        return jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), self.storage, like)

    @property
    def layout(self) -> Layout:
        return self.storage.layout

    @property
    def segments(self) -> int:
        return self.call.segments.sizes.shape[0]

    @property
    def group(self) -> int:
        return self.call.q.shape[2]

    def work(self, index: Array, head: Array, vectors: Vectors) -> "Work":
        segment, rows = self.call.segments.at(index), self.storage.rows
        segment = segment._replace(sizes=jnp.where(self.takes(segment.sizes), segment.sizes, 0))
        if self.call.width:
            segment = segment._replace(starts=index * self.call.width)
        row = rows.at(jnp.minimum(segment.rows, rows.counters.lengths.shape[0] - 1))
        return Work(self, segment, row, head, vectors)


@dataclasses.dataclass(frozen=True)
class Work:
    """A head's queries count through the segment, token after token. A token that it gives is in every vector."""

    refs: Refs
    segment: Segments
    row: Row
    head: Array
    vectors: Vectors

    @property
    def layout(self) -> Layout:
        return self.row.layout

    @property
    def softcap(self) -> Array | None:
        return jax.tree.map(lambda ref: ref[0], self.refs.call.options.softcap)

    def own(self, ref: Any) -> Any:
        """Of a leaf `[batch, heads, ...]`."""
        return ref.at[self.row.index, self.head]

    def basis(self, part: Part) -> Basis:
        return self.vectors.basis(part, self.refs.storage.calibration, self.refs.signs, self.row.index, self.head)

    def token_queries(self, token: Any) -> Any:
        """A reference `[group, dim]`."""
        return self.refs.call.q.at[self.segment.starts + token, self.head]

    def queries(self, first: Any, part: Part | None = None) -> Array:
        """Scaled, from a multiple of the vectors' count on. Those past the segment's end are some others."""
        vectors, group, call = self.vectors, self.refs.group, self.refs.call
        own = slice(None) if part is None else pl.ds(part.start, part.dim)
        if call.width == 1:
            q = vectors.load_from(self.token_queries(0).at[:, own], first)
        elif group % vectors.count == 0:
            token = jnp.minimum(div(first, group), self.segment.sizes - 1)
            q = vectors.load_from(self.token_queries(token).at[:, own], lax.rem(first, group))
        else:

            def one(index: Array) -> Array:
                return vectors.repeated(self.token_queries(div(index, group)).at[lax.rem(index, group), own])

            place = vectors.iota(part.dim if part else call.q.shape[3], 0)
            q = vectors.gathered(one, place, first, self.segment.sizes * group)
        return q.astype(jnp.float32) * call.options.scale[0]

    def sight(self, first: Any, places: Array, load: Callable[[Any], Array]) -> Sight:
        """That of the queries from `first` on, in the layout of their `places`, into which `load` reads."""
        call, segment, index = self.refs.call, self.segment, places + first
        depths = div(index, self.refs.group)
        if call.depths is not None:
            depths = load(call.depths.at[pl.ds(segment.starts * self.refs.group + first, len(places))])
        slots = jnp.where(index < segment.counts * self.refs.group, jnp.maximum(segment.first + depths, -1), -1)
        return Sight.of(self.layout, slots, self.row.oldest_exact)

    def widest_sight(self, first: Any, count: int) -> tuple[Sight, Sight]:
        """As scalars, those of the earliest and of the latest slots at which some queries may stand."""
        group, segment = self.refs.group, self.segment
        bounds = (div(first, group), div(first + count - 1, group)) if self.refs.call.depths is None else (0, 2**30)
        slots = (jnp.maximum(segment.first + jnp.minimum(x, segment.sizes - 1), -1) for x in bounds)
        earliest, latest = (Sight.of(self.layout, x, self.row.oldest_exact) for x in slots)
        return earliest, latest

    def new_token(self, index: Any) -> Parts:
        pairs = zip(self.layout.record.parts, self.refs.call.tokens)
        place = (self.segment.starts + index, self.head)
        return tuple(as_stored(part, self.vectors.repeated(ref.at[place])) for part, ref in pairs)

    def copy_of(self, buffer: exact.Buffer, part: int, cell: Any) -> Any:
        """A reference to the bits of one part of an exact token."""
        dim = self.layout.record.parts[part].dim
        return buffer.bits[part].at[buffer.owner(self.row), cell, pl.ds(self.head * dim, dim)]

    def exact_token(self, buffer: exact.Buffer, slot: Array) -> Parts:
        cell = jnp.maximum(buffer.cell(self.row, slot, slot), 0)
        return tuple(
            floats.from_bits(self.vectors.repeated(self.copy_of(buffer, i, cell)).astype(jnp.int32), part.format.dtype)
            for i, part in enumerate(self.layout.record.parts)
        )

    def joined(self, token: Parts) -> tuple[Array, Array]:
        """Its key and its value."""
        record = self.layout.record
        return join(list(token[: len(record.scored)])), token[record.parts.index(record.values)]


def as_stored(part: Part, x: Array) -> Array:
    """Rounded to the logical dtype, in float32."""
    return x.astype(jnp.float32) if x.dtype == part.format.dtype else rounded(x, part.format)
