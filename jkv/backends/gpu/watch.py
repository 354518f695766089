"""Learning and the rating of noise, for one segment and head. A GPU would wait longer for XLA's conditions.

It mostly finds nothing to do. The warps all hold the same token.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkv.arrays import ceil_div, div
from jkv.backends.gpu import encode, store
from jkv.backends.gpu.vectors import Vectors, either
from jkv.backends.gpu.work import Work
from jkv.cache import noise
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.watch import is_learning
from jkv.encodings import floats
from jkv.spec import learning


class Shared(NamedTuple):
    floats: dict[int, Any]  # by dim
    bits: Any


def shared_memory(layout: Layout, vectors: Vectors) -> Shared:
    dims = (layout.spec.head_dim, layout.record.values.dim)
    own = {dim: plgpu.SMEM((vectors.count, dim), jnp.float32) for dim in dims}
    return Shared(own, plgpu.SMEM((vectors.count, dims[0]), jnp.int32))


def watch(work: Work, encoding: encode.Shared, shared: Shared) -> None:
    if (state := work.refs.storage.watch) is None:
        return
    layout, row, segment, block = work.layout, work.row, work.segment, _Block(work, encoding, shared)
    if layout.sample_size:
        pl.when(is_learning(layout, state.policy[row.index], row.end, row.oldest_exact))(block.learn)
    samples = work.own(state.noise)[noise.Noise.places(layout.spec).samples.start]
    pl.when(noise.is_due(samples, segment.first, segment.last))(block.observe)


@dataclasses.dataclass
class _Block:
    work: Work
    encoding: encode.Shared
    shared: Shared

    def learn(self) -> None:
        work, size, first = self.work, self.work.layout.sample_size, self.work.segment.first
        if size == 1:
            self._keep(learning.from_one_token(work.joined(work.new_token(0))[0], self._query_squares()))
            return

        @pl.loop(jnp.maximum(first, 1), jnp.minimum(work.segment.last + 1, size))
        def remember_query(slot: Array) -> None:
            q = self._query(slot - first, slot % work.refs.group) if work.refs.teaches else self._zeros()
            bits = floats.to_bits(floats.round_to(q, jnp.bfloat16), jnp.bfloat16)
            work.vectors.store_one(bits, self.shared.bits, self._remembered(slot))

        @pl.when(work.segment.last >= size - 1)
        def complete() -> None:
            self._keep(learning.from_sample(self._total))
            pl.loop(0, first)(self._encode_again)

    def observe(self) -> None:
        work, segment, own = self.work, self.work.segment, self.work.own(self.work.refs.storage.watch.noise)
        *places, samples, level = jax.tree.leaves(noise.Noise.places(work.layout.spec))
        refs = [own.at[pl.ds(x.start, x.stop - x.start)] for x in places]
        *keys, squares = map(work.vectors.repeated, refs)
        # Those of `noise.sampled`, but for token 0.
        most = min(work.refs.call.most, noise.KEYS)
        stride = jnp.maximum(div(segment.sizes, most), 1)
        count = jnp.minimum(div(jnp.minimum(segment.sizes - 1, segment.last - 1), stride) + 1, most)

        def each_sampled(add: Callable[[Any, Any], Any], total: Any) -> Any:
            """From the oldest on."""
            if most == 1:
                return add(0, total)
            return lax.fori_loop(0, count, lambda i, x: add(segment.sizes - 1 - (count - 1 - i) * stride, x), total)

        def include(token: Any, old: noise.Noise) -> noise.Noise:
            key, value = work.joined(work.new_token(token))
            return old.including(1.0, [key, *old.keys[:-1]], value * value)

        new = each_sampled(include, noise.Noise(keys, squares, own[samples.start], own[level.start]))
        if work.refs.call.q is not None:
            rated = noise.queries_rated(work.layout, True, segment.last, segment.sizes).astype(jnp.float32)
            new = new._replace(level=new.rated(rated, self._worst(new, each_sampled, count)))
        for ref, x in zip(refs, jax.tree.leaves(new)):
            self._store(x, ref)
        own[samples.start], own[level.start] = new.samples, new.level

    def _worst(self, estimate: noise.Noise, each_sampled: Callable[..., Any], count: Array) -> Array:
        work, record, vectors = self.work, self.work.layout.record, self.work.vectors
        calibration = jax.tree.map(lambda ref: vectors.repeated(work.own(ref)), work.refs.storage.calibration)

        def include(i: Array, worst: Array) -> Array:
            def add(token: Any, sums: tuple[Array, Array]) -> Any:
                q = vectors.load_from(work.token_queries(token), i * vectors.count).astype(jnp.float32)
                found = estimate.of_scores(record, calibration, q * work.refs.call.options.scale[0])
                return jax.tree.map(jnp.add, sums, found)

            means = (x / count.astype(jnp.float32) for x in each_sampled(add, (vectors.zeros(), vectors.zeros())))
            return jnp.maximum(worst, estimate.shares(record, *means))

        return lax.fori_loop(0, ceil_div(work.refs.group, vectors.count), include, vectors.zeros()).max()

    def _total(self, term: Callable[[learning.Token], Any]) -> Any:
        work, first = self.work, self.work.segment.first

        def at(slot: Any) -> Any:
            pairs = zip(work.new_token(jnp.maximum(slot - first, 0)), self._held(slot))
            token = tuple(either(slot >= first, new, old) for new, old in pairs)
            query = floats.from_bits(work.vectors.repeated(self._remembered(slot)).astype(jnp.int32), jnp.bfloat16)
            return term(learning.Token(*work.joined(token), query, self._zeros() + 1))

        zeros = jax.tree.map(lambda x: work.vectors.zeros(x.shape[1]), jax.eval_shape(at, first))
        return lax.fori_loop(1, work.layout.sample_size, lambda i, x: jax.tree.map(jnp.add, x, at(i)), zeros)

    def _encode_again(self, slot: Array) -> None:
        encode.encode(self.work, self._held(slot), self.encoding)
        store.store_record(self.work, encode.record_of(self.work, self.encoding, 0), slot, slot)

    def _held(self, slot: Array) -> Parts:
        recent, *first = (self.work.exact_token(buffer, slot) for buffer in self.work.refs.storage.buffers)
        is_first = slot < self.work.layout.exact.first
        return tuple(either(is_first, a, b) for a, b in zip(*first, recent)) if first else recent

    def _query(self, token: Any, member: Any) -> Array:
        return self.work.vectors.repeated(self.work.token_queries(token).at[member]).astype(jnp.float32)

    def _query_squares(self) -> Array:
        if not (refs := self.work.refs).teaches:
            return self._zeros()
        scale = refs.call.options.scale[0]
        total = lax.fori_loop(0, refs.group, lambda i, x: x + jnp.square(self._query(0, i) * scale), self._zeros())
        return total / refs.group

    def _remembered(self, slot: Array) -> Any:
        dim = self.work.layout.spec.head_dim
        return self.work.own(self.work.refs.storage.watch.queries).at[pl.ds((slot - 1) * dim, dim)]

    def _keep(self, calibration: Any) -> None:
        jax.tree.map(lambda x, ref: self._store(x, self.work.own(ref)), calibration, self.work.refs.storage.calibration)

    def _store(self, x: Array, target: Any) -> None:
        self.work.vectors.store_one(x, self.shared.floats[x.shape[1]], target)

    def _zeros(self) -> Array:
        return self.work.vectors.zeros(self.work.layout.spec.head_dim)
