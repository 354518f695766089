"""What every kernel starts from: references to a storage and a call, and one segment and head of them."""

import dataclasses
import functools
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
from jkv.backends.gpu.vectors import Vectors, copy_line, signs_for
from jkv.backends.interface import Call, Segments, Visible
from jkv.backends.learn import teaches
from jkv.cache import exact
from jkv.cache.addressing import Row
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts
from jkv.cache.storage import Storage
from jkv.calibration.basis import Basis
from jkv.encodings import floats
from jkv.spec.format import rounded


@dataclasses.dataclass(frozen=True)
class Refs:
    """The kernels close over these. Each gets only those that it uses, and what it writes is written in place."""

    storage: Storage  # with the codes `as_rows`, the buffers `by_owner`, and the means `[runs, heads, dim]`
    call: Call  # with queries `[tokens, heads, group, dim]`, and a depth for each of a head's queries
    signs: Any
    heads: int
    takes: Callable[[Array], Array] = lambda sizes: sizes > 0  # which segments; the others count as empty

    @classmethod
    def of(cls, storage: Storage, call: Call) -> "Refs":
        heads, own = storage.heads, dataclasses.replace(call, tokens=jax.tree.map(loadable, call.tokens), mask=None)
        if call.width:  # the kernels work these out, which saves a launch
            own = own.having(starts=None)
        if call.q is not None:
            q = loadable(call.q).reshape(len(call.q), heads, -1, call.q.shape[-1])
            options = jax.tree.map(jnp.atleast_1d, call.options._replace(softcap=call.options.usable_softcap))
            is_plain = call.depths is None or call.width == 1
            depths = None if is_plain else jnp.pad(call.depths.repeat(q.shape[2]), (0, ROWS))
            own = dataclasses.replace(own, q=q, options=options, depths=depths)
        laid_out = storage._replace(codes=as_rows(storage.codes), buffers=exact.by_owner(storage.buffers))
        laid_out = laid_out._replace(means=jax.tree.map(lambda x: x.reshape(-1, heads, x.shape[-1]), storage.means))
        laid_out, own, signs = jax.tree.map(jax.new_ref, (laid_out, own, jnp.asarray(signs_for(storage.layout.record))))
        return cls(laid_out, own, signs, heads)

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
        return Work(self, index, segment, row, head, vectors)


@dataclasses.dataclass(frozen=True)
class Work:
    """A head's queries count through the segment, token after token. A token that it gives is in every vector."""

    refs: Refs
    index: Array  # of the segment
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

    @property
    def scale(self) -> Array:
        return self.refs.call.options.scale[0]

    def own(self, ref: Any) -> Any:
        """Of a leaf `[batch, heads, ...]`."""
        return ref.at[self.row.index, self.head]

    def basis(self, part: Part) -> Basis:
        return self.vectors.basis(part, self.refs.storage.calibration.given, self.refs.signs, self.row.index, self.head)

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
        return q.astype(jnp.float32) * self.scale

    def visible(self, first: Any, places: Array, load: Callable[[Any], Array]) -> Visible:
        """That of the queries from `first` on, in the layout of their `places`, into which `load` reads."""
        call, segment, index = self.refs.call, self.segment, places + first
        depths = div(index, self.refs.group)
        if call.depths is not None:
            depths = load(call.depths.at[pl.ds(segment.starts * self.refs.group + first, len(places))])
        slots = jnp.where(index < segment.counts * self.refs.group, jnp.maximum(segment.first + depths, -1), -1)
        return Visible.of(self.layout, slots, self.row.oldest_exact)

    def widest_visible(self, first: Any, count: int) -> tuple[Visible, Visible]:
        """As scalars, those of the earliest and of the latest slots at which some queries may stand."""
        group, segment = self.refs.group, self.segment
        bounds = (div(first, group), div(first + count - 1, group)) if self.refs.call.depths is None else (0, 2**30)
        slots = (jnp.maximum(segment.first + jnp.minimum(x, segment.sizes - 1), -1) for x in bounds)
        earliest, latest = (Visible.of(self.layout, x, self.row.oldest_exact) for x in slots)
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

    def copy_token(self, index: int, slot: Array, target: Any) -> None:
        """One part of a token that is new, or that has an exact copy."""
        part, segment = self.layout.record.parts[index], self.segment
        new = self.refs.call.tokens[index].at[segment.starts + jnp.maximum(slot - segment.first, 0), self.head]
        pl.when(slot >= segment.first)(lambda: copy_line(new, target, functools.partial(as_stored, part)))
        for buffer in self.refs.storage.buffers if self.layout.sample_size > 1 else ():

            @pl.when((slot < segment.first) & ((slot < self.layout.exact.first) == isinstance(buffer, exact.First)))
            def _(buffer: exact.Buffer = buffer) -> None:
                held = self.copy_of(buffer, index, buffer.cell(self.row, slot, slot))
                copy_line(held, target, lambda x: floats.from_bits(x.astype(jnp.int32), part.format.dtype))

    def held_query(self, slot: Array) -> Any:
        """A reference to its bits."""
        dim, ring = self.layout.spec.head_dim, self.refs.storage.calibration.queries
        return ring.at[self.row.index, self.layout.recent_cell(slot), pl.ds(self.head * dim, dim)]

    def copy_query(
        self, slot: Array, oldest: Array, target: Any, start: int, change: Callable[[Array], Array] = lambda x: x
    ) -> None:
        """From its element `start` on, that which a row remembers of a token from the slot `oldest` on, or zeros."""
        own = pl.ds(start, target.shape[0])
        segment, has_new = self.segment, self.refs.call.q is not None and teaches(self.layout, self.refs.group)
        is_new = (slot >= jnp.maximum(oldest, segment.first)) & has_new
        is_held = (slot < segment.first) & (slot >= oldest)
        pl.when(~(is_new | is_held))(lambda: copy_line(self.refs.signs.at[: target.shape[0]], target, lambda x: x * 0))
        if has_new:
            queries = self.token_queries(jnp.maximum(slot - segment.first, 0))
            new = queries.at[lax.rem(jnp.abs(slot), self.refs.group), own]
            narrow = functools.partial(floats.round_to, dtype=jnp.bfloat16)
            pl.when(is_new)(lambda: copy_line(new, target, lambda x: change(narrow(x.astype(jnp.float32)))))
        if self.refs.storage.calibration.queries is not None:
            held = self.held_query(slot).at[own]
            pl.when(is_held)(lambda: copy_line(held, target, lambda x: change(from_bfloat16(x))))

    def stored_means(self, slot: Array) -> list[Any]:
        """References to the bits of each part of its run's mean; none if the keys learn none."""
        return [ref.at[jnp.maximum(self.row.run(slot), 0), self.head] for ref in self.refs.storage.means or ()]

    def joined(self, token: Parts) -> tuple[Array, Array]:
        """Its key and its value."""
        record = self.layout.record
        return join(list(token[: len(record.scored)])), token[record.parts.index(record.values)]


def as_stored(part: Part, x: Array) -> Array:
    """Rounded to the logical dtype, in float32."""
    return x.astype(jnp.float32) if x.dtype == part.format.dtype else rounded(x, part.format)


def from_bfloat16(bits: Array) -> Array:
    return floats.from_bits(bits.astype(jnp.int32), jnp.bfloat16)


def to_bfloat16(x: Array) -> Array:
    return floats.to_bits(x, jnp.bfloat16)
