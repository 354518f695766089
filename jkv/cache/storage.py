"""What a back end gets of a cache, and the one way in which a step changes one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import put_rows, take_rows
from jkv.cache import exact
from jkv.cache.addressing import Rows, rows_of
from jkv.cache.kvcache import Counters, KVCache
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.spec.basis import Basis
from jkv.spec.calibration import Calibration

Result = TypeVar("Result")


class Storage(NamedTuple):
    """The arrays of some rows, and where their slots lie. It knows nothing of faults, nor of positions."""

    rows: Rows
    codes: Any
    buffers: list[exact.Buffer]
    calibration: Calibration | None  # [batch, heads, dim]
    watch: Any  # None if all is dense

    @property
    def layout(self) -> Layout:
        return self.rows.layout

    @property
    def ends(self) -> Array:
        return self.rows.counters.ends

    @property
    def heads(self) -> int:
        return self.codes.shape[-4]

    @property
    def token_calibration(self) -> Calibration | None:
        """For vectors `[batch, tokens, heads, dim]`."""
        return jax.tree.map(lambda x: x[:, None], self.calibration)

    @property
    def bases(self) -> list[Basis]:
        return [part.basis(self.token_calibration) for part in self.layout.record.parts]

    def after_write(self, codes: Array, buffers: list[exact.Buffer], counters: Counters) -> "Storage":
        return self._replace(rows=dataclasses.replace(self.rows, counters=counters), codes=codes, buffers=buffers)

    def finish_write(self, codes: Array, tokens: Parts, slots: Array) -> "Storage":
        """The rest of a write, in XLA, for a back end that has made the `codes` of some rounded tokens."""
        buffers = [exact.write(self.rows, buffer, tokens, slots) for buffer in self.buffers]
        return self.after_write(codes, buffers, self.rows.counters.after(self.layout, slots.max(1)))

    def emptied(self, rows: Array) -> "Storage":
        """As if the rows where `rows` is true held no token."""
        counters = jax.tree.map(lambda x: jnp.where(rows, 0, x), self.rows.counters)
        return self.after_write(self.codes, self.buffers, counters)

    def of_rows(self, rows: Array | None) -> "Storage":
        """Some rows, or with None all. The codes stay whole, and so do a pool's first tokens."""
        if rows is None:
            return self
        pooled = [self.codes, *(x for each in self.buffers if exact.is_pooled(self.rows, each) for x in each.bits)]
        return jax.tree.map(lambda x: x if any(x is each for each in pooled) else take_rows(x, rows), self._owned())

    def on_rows(self, rows: Array | None, run: Callable[["Storage"], tuple[Result, "Storage"]]) -> tuple[Result, Any]:
        """Runs something on those rows. What it does to rows past the last is left out."""
        result, changed = run(view := self.of_rows(rows))
        if rows is None:
            return result, changed

        def put(old: Array, before: Array, after: Array) -> Array:
            return after if before is old else old if after is before else put_rows(old, rows, after)

        whole = jax.tree.map(put, self._owned(), view, changed)
        return result, whole._replace(rows=dataclasses.replace(whole.rows, owners=self.rows.owners))

    def _owned(self) -> "Storage":
        return self._replace(rows=dataclasses.replace(self.rows, owners=self.rows.all().owner[:, 0]))


def storage_of(cache: KVCache) -> Storage:
    return Storage(rows_of(cache), cache._codes, exact.buffers_of(cache), cache._calibration, cache._watch)


def append(cache: KVCache, write: Callable[[Storage], tuple[Result, Storage]]) -> tuple[Result, KVCache]:
    """Lets `write` add tokens to rows that `admit` has let through. The codes and the counters change together.

    An array that no write changes stays the same object: see `views.py`.
    """
    result, new = write(storage_of(cache))
    counters, bits = new.rows.counters, {type(buffer): buffer.bits for buffer in new.buffers}
    return result, dataclasses.replace(
        cache,
        lengths=counters.lengths,
        _oldest=counters.oldest,
        _oldest_exact=counters.oldest_exact,
        _codes=new.codes,
        _first=bits.get(exact.First),
        _recent=bits.get(exact.Recent),
        _calibration=new.calibration if cache._layout.sample_size else cache._calibration,
        _watch=cache._watch and new.watch._replace(policy=cache._watch.policy),
    )
