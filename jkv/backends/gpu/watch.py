"""A decode step's learning and rating of noise. A GPU would wait longer for XLA's conditions than for the work.

A thread block takes one row and head, and mostly finds nothing to do. Its warps all hold the same token.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div
from jkv.backends.base import loadable, one_by_one
from jkv.backends.gpu import chip, compat, write
from jkv.backends.gpu.matrices import join
from jkv.backends.gpu.tiles import as_rows
from jkv.backends.gpu.vectors import Vectors, copy_line, signs_for
from jkv.backends.watch import Fresh, teaches
from jkv.cache import exact, noise
from jkv.cache.addressing import Row
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.cache.watch import is_learning
from jkv.encodings import floats
from jkv.spec import learning
from jkv.spec.format import rounded


class _Inputs(NamedTuple):
    written: write.Inputs  # what the write of the same token gets
    q: Any  # [batch, heads, group, dim]
    scale: Any
    buffers: list[exact.Buffer]
    policy: Any


class _Targets(NamedTuple):
    """None where this layout leaves them alone."""

    noise: Any
    calibration: Any
    queries: Any
    codes: Any


class _Shared(NamedTuple):
    written: write.Shared
    floats: dict[int, Any]  # by dim
    bits: Any


def watch(storage: Storage, fresh: Fresh) -> Storage:
    layout, (batch, heads, _) = storage.layout, storage.watch.noise.shape
    assert fresh.tokens is not None
    tokens = tuple(loadable(x.swapaxes(1, 2)) for x in fresh.tokens)
    given = None if layout.sample_size else storage.calibration
    inputs = _Inputs(
        written=write.Inputs(storage.rows, tokens, fresh.slots, None, given, signs_for(layout.record)),
        q=None if fresh.q is None else loadable(fresh.q.reshape(batch, heads, -1, fresh.q.shape[-1])),
        scale=None if fresh.scale is None else fresh.scale.reshape(1),
        buffers=exact.by_owner(storage.buffers) if layout.sample_size > 1 else [],
        policy=storage.watch.policy,
    )
    old = _Targets(
        storage.watch.noise,
        storage.calibration if layout.sample_size else None,
        storage.watch.queries,
        as_rows(storage.codes) if layout.sample_size > 1 else None,
    )
    new = _launch((layout, teaches(layout, fresh, heads)), inputs, old)
    return storage._replace(
        codes=storage.codes if new.codes is None else new.codes.reshape(storage.codes.shape),
        calibration=new.calibration or given,
        watch=storage.watch._replace(noise=new.noise, queries=new.queries),
    )


@one_by_one
def _launch(static: tuple[Layout, bool], inputs: _Inputs, old: _Targets) -> _Targets:
    (layout, has_queries), (batch, heads, _) = static, old.noise.shape
    vectors, targets = Vectors.for_record(layout.record, 1), jax.tree.map(jax.new_ref, old)

    def body(inputs: _Inputs, _: tuple, shared: _Shared) -> None:
        row, head = inputs.written.rows.at(lax.axis_index("row")), lax.axis_index("head")
        slot = inputs.written.slots[row.index, 0]
        block = _Block(inputs, targets, shared, vectors, row, head, slot, has_queries)
        if layout.sample_size:
            learns = is_learning(layout, inputs.policy[row.index], row.end, row.oldest_exact)
            pl.when(learns & (slot >= 0))(block.learn)
        samples = targets.noise[row.index, head, noise.Noise.places(layout.spec).samples.start]
        pl.when(noise.is_due(samples, slot, slot))(block.observe)

    shared = _Shared(
        write.shared_for(layout, vectors),
        {
            dim: plgpu.SMEM((vectors.count, dim), jnp.float32)
            for dim in (layout.spec.head_dim, layout.record.values.dim)
        },
        plgpu.SMEM((vectors.count, layout.spec.head_dim), jnp.int32),
    )
    chip.launch("jkv_watch", {"head": heads, "row": batch}, body, inputs, (), shared)
    return jax.tree.map(jax.freeze, targets)


@dataclasses.dataclass
class _Block:
    inputs: _Inputs
    targets: _Targets
    shared: _Shared
    vectors: Vectors
    row: Row
    head: Array
    slot: Array
    has_queries: bool  # to learn from

    def learn(self) -> None:
        size = self.row.layout.sample_size
        if size == 1:
            self._keep(learning.from_one_token(self._joined(self._incoming())[0], self._query_squares()))
            return

        @pl.when(self.slot > 0)
        def remember_query() -> None:
            q = self._query(self.slot % self.inputs.q.shape[2]) if self.has_queries else self._zeros()
            self._store(floats.to_bits(floats.round_to(q, jnp.bfloat16), jnp.bfloat16), self._remembered(self.slot))

        @pl.when(self.slot == size - 1)
        def complete() -> None:
            self._keep(learning.from_sample(self._total))
            pl.loop(0, size - 1)(self._encode_again)

    def observe(self) -> None:
        layout, own = self.row.layout, self._own(self.targets.noise)
        *places, samples, level = jax.tree.leaves(noise.Noise.places(layout.spec))
        refs = [own.at[pl.ds(x.start, x.stop - x.start)] for x in places]
        (*keys, squares), (key, value) = map(self.vectors.repeated, refs), self._joined(self._incoming())
        new = noise.Noise(keys, squares, own[samples.start], own[level.start]).including(
            1.0, [key, *keys[:-1]], value * value
        )
        if self.inputs.q is not None:
            new = new._replace(level=new.rated(jnp.where(layout.shows_codes(self.slot), 1.0, 0.0), self._worst(new)))
        for ref, x in zip(refs, jax.tree.leaves(new)):
            self._store(x, ref)
        own[samples.start], own[level.start] = new.samples, new.level

    def _worst(self, estimate: noise.Noise) -> Array:
        record, vectors, queries = self.row.layout.record, self.vectors, self._own(self.inputs.q)
        refs = self.targets.calibration or self.inputs.written.calibration
        calibration = jax.tree.map(lambda ref: vectors.repeated(self._own(ref)), refs)

        def include(i: Array, worst: Array) -> Array:
            q = vectors.load_from(queries, i * vectors.count).astype(jnp.float32) * self.inputs.scale[0]
            return jnp.maximum(worst, estimate.shares(record, *estimate.of_scores(record, calibration, q)))

        return lax.fori_loop(0, ceil_div(queries.shape[0], vectors.count), include, vectors.zeros()).max()

    def _total(self, term: Callable[[learning.Token], Any]) -> Any:
        def at(slot: Any) -> Any:
            parts = (_either(slot == self.slot, new, old) for new, old in zip(self._incoming(), self._held(slot)))
            query = floats.from_bits(self.vectors.repeated(self._remembered(slot)).astype(jnp.int32), jnp.bfloat16)
            return term(learning.Token(*self._joined(tuple(parts)), query, self._zeros() + 1))

        zeros = jax.tree.map(lambda x: self.vectors.zeros(x.shape[1]), jax.eval_shape(at, self.slot))
        return lax.fori_loop(1, self.row.layout.sample_size, lambda i, x: jax.tree.map(jnp.add, x, at(i)), zeros)

    def _encode_again(self, slot: Array) -> None:
        inputs = self.inputs.written._replace(calibration=self.targets.calibration)
        targets = write.Targets(self.targets.codes, [], None)
        write.Run(inputs, targets, self.shared.written, self.vectors, self.row, self.head, slot, slot).write(
            self._held(slot).__getitem__
        )

    def _incoming(self) -> Parts:
        pairs = zip(self.row.layout.record.parts, self.inputs.written.tokens)
        return tuple(rounded(self.vectors.repeated(self._own(ref).at[0]), part.format) for part, ref in pairs)

    def _held(self, slot: Array) -> Parts:
        """From the exact copies."""

        def load(index: int, buffer: exact.Buffer) -> Array:
            dim, cell = self.row.layout.record.parts[index].dim, jnp.maximum(buffer.cell(self.row, slot, slot), 0)
            ref = buffer.bits[index].at[buffer.owner(self.row), cell, pl.ds(self.head * dim, dim)]
            return self.vectors.repeated(ref).astype(jnp.int32)

        def of_part(index: int) -> Array:
            recent, first = self.inputs.buffers[0], self.inputs.buffers[-1]
            bits = _either(slot < self.row.layout.exact.first, load(index, first), load(index, recent))
            return floats.from_bits(bits, self.row.layout.record.parts[index].format.dtype)

        return tuple(map(of_part, range(len(self.row.layout.record.parts))))

    def _joined(self, tokens: Parts) -> tuple[Array, Array]:
        record = self.row.layout.record
        return join(list(tokens[: len(record.scored)])), tokens[record.parts.index(record.values)]

    def _query(self, member: Any) -> Array:
        return self.vectors.repeated(self._own(self.inputs.q).at[member]).astype(jnp.float32)

    def _query_squares(self) -> Array:
        if not self.has_queries:
            return self._zeros()
        group = self.inputs.q.shape[2]
        return (
            lax.fori_loop(0, group, lambda i, x: x + jnp.square(self._query(i) * self.inputs.scale[0]), self._zeros())
            / group
        )

    def _remembered(self, slot: Array) -> Any:
        dim = self.row.layout.spec.head_dim
        return self._own(self.targets.queries).at[pl.ds((slot - 1) * dim, dim)]

    def _keep(self, calibration: Any) -> None:
        jax.tree.map(lambda x, ref: self._store(x, self._own(ref)), calibration, self.targets.calibration)

    def _store(self, x: Array, target: Any) -> None:
        shared = self.shared.floats[x.shape[1]] if x.dtype == jnp.float32 else self.shared.bits
        compat.store(shared, x)
        copy_line(shared.at[0], target)

    def _own(self, ref: Any) -> Any:
        return ref.at[self.row.index, self.head]

    def _zeros(self) -> Array:
        return self.vectors.zeros(self.row.layout.spec.head_dim)


def _either(condition: Array, chosen: Array, other: Array) -> Array:
    """Mosaic does not broadcast a scalar condition by itself."""
    return lax.select(jnp.broadcast_to(condition.astype(jnp.int32), chosen.shape) != 0, chosen, other)
