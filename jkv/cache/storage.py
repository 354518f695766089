"""What a back end gets of a cache, and the one way in which a step changes one."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from jkv.arrays import put_rows, take_rows
from jkv.cache import exact, means
from jkv.cache.addressing import Rows, rows_of
from jkv.cache.kvcache import Counters, KVCache
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.calibration.basis import Basis
from jkv.calibration.state import CalibrationState

Result = TypeVar("Result")


class Storage(NamedTuple):
    """The arrays of some rows, and where their slots lie. It knows nothing of faults, nor of positions."""

    rows: Rows
    codes: Any
    buffers: list[exact.Buffer]
    means: Any  # None unless it learns
    calibration: CalibrationState

    @property
    def layout(self) -> Layout:
        return self.rows.layout

    @property
    def ends(self) -> Array:
        return self.rows.counters.ends

    @property
    def heads(self) -> int:
        return self.codes.shape[-4]

    def bases(self, runs: Array | None) -> list[Basis]:
        """For vectors `[batch, tokens, heads, dim]`, which lie in the runs that `runs_at` gives."""
        given, record = jax.tree.map(lambda x: x[:, None], self.calibration.given), self.layout.record
        found = () if runs is None else means.read(self.means, runs)
        pairs = itertools.zip_longest(record.parts, found)
        return [dataclasses.replace(part.basis(given), mean=mean) for part, mean in pairs]

    def runs_at(self, slots: Array) -> Array | None:
        return None if self.means is None else self.rows.all().run(slots)

    def after_write(self, codes: Array, buffers: list[exact.Buffer], counters: Counters) -> "Storage":
        return self._replace(rows=dataclasses.replace(self.rows, counters=counters), codes=codes, buffers=buffers)

    def finish_write(self, codes: Array, tokens: Parts, slots: Array) -> "Storage":
        """The rest of a write, in XLA, for a back end that has made the `codes` of some rounded tokens."""
        buffers = [exact.write(self.rows, buffer, tokens, slots) for buffer in self.buffers]
        return self.after_write(codes, buffers, self.rows.counters.after(self.layout, slots.max(1)))

    def shortened(self, n: Array) -> "Storage":
        """As if each row held so many tokens fewer."""
        counters = self.rows.counters
        return self.after_write(self.codes, self.buffers, counters._replace(lengths=counters.lengths - n))

    def of_rows(self, rows: Array | None) -> "Storage":
        """Some rows, or with None all. The codes and means stay whole, and so do a pool's first tokens."""
        if rows is None:
            return self
        pooled = jax.tree.leaves((self.codes, self.means, [x for x in self.buffers if exact.is_pooled(self.rows, x)]))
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
    return Storage(rows_of(cache), cache._codes, exact.buffers_of(cache), cache._means, cache._calibration)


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
        _means=new.means,
        _calibration=cache._calibration._replace(queries=new.calibration.queries, noise=new.calibration.noise),
    )


def record_noise(cache: KVCache, rated: Storage) -> KVCache:
    """After a call that has stored nothing."""
    return dataclasses.replace(cache, _calibration=cache._calibration.with_level_above_limit(rated.calibration))
