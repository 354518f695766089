"""Random requests with forks, pre-emption and spills, through real paged caches and against plain attention.

A token's value is a hash of the whole text up to it, and queries are zero, so a page of any other text shows in the
mean that attention gives. `benchmarks/serving.py` runs this at length.
"""

import collections
import itertools
import random
import zlib

import jax
import numpy as np

import jkv

RETENTIONS = (jkv.Full(48), jkv.Window(6, keep=1), jkv.Chunked(8))
ROWS, PAGE, PAGES, BUDGET, DIM = 4, 4, 14, 32, 4


@jax.jit
def _step(caches, copies, table, lengths, values, starts):
    caches = jkv.set_pages(jkv.copy_pages(caches, copies), table, lengths)
    outs, caches = zip(*(jkv.attend_packed(cache, 0 * values, 0 * values, values, starts) for cache in caches))
    return outs, list(caches)


def _value(text):
    return zlib.crc32(repr(text).encode()) % 1000


def _mean(retention, text):
    """The text begins with its namespace."""
    p = len(text) - 2
    first = [0, p - 5, p // 8 * 8][RETENTIONS.index(retention)]
    return np.mean([_value(text[: t + 2]) for t in range(p + 1) if t >= first or t < retention.keep])


class Simulation:
    def __init__(self, seed):
        specs = [jkv.CacheSpec(num_kv_heads=1, head_dim=DIM, retention=each) for each in RETENTIONS]
        self.caches = [jkv.init_paged(spec, ROWS, num_pages=PAGES, page_size=PAGE, max_length=48) for spec in specs]
        self.store = jkv.PageStore(self.caches, 60_000, model="hash")
        self.pools, self.rng, self.names = (
            jkv.PagePools(self.caches, store=self.store),
            random.Random(seed),
            itertools.count(),
        )
        self.prefixes = [self.rng.choices(range(9), k=self.rng.randrange(4, 24)) for _ in range(6)]
        self.running, self.waiting, self.outcomes = {}, collections.deque(), collections.Counter()

    def run(self, requests):
        for _ in range(requests):
            self.waiting.append([self.rng.choice("ab"), *self.rng.choice(self.prefixes), *self._ending()])
        while self.waiting or self.running:
            self._admit()
            self._advance()
        jkv.check(self.caches)
        assert [pool.free_pages for pool in self.pools.pools.values()] == [PAGES] * len(RETENTIONS)
        assert self.store.nbytes <= self.store.budget
        return self.outcomes

    def _ending(self):
        return self.rng.choices(range(3), k=self.rng.randrange(1, 12))

    def _admit(self):
        if (row := next((row for row in range(ROWS) if row not in self.running), None)) is None:
            return
        name = next(self.names)
        # A row can be forked once the device has been told of it.
        parents = [row for row, (own, _) in self.running.items() if 0 < self.pools.length(own) < 30]
        if parents and self.rng.random() < 0.15:
            own, text = self.running[parent := self.rng.choice(parents)]
            self.pools.fork(own, name)
            self.caches = jkv.take(self.caches, [parent if each == row else each for each in range(ROWS)])
            self.running[row] = name, text[: 1 + self.pools.length(own)] + self._ending()
            self.outcomes["forks"] += 1
        elif self.waiting:
            text = self.waiting.popleft()
            self.outcomes["hits"] += self.pools.open(name, text[1:], namespace=text[0]) > 0
            self.outcomes["loads"] += any(pool._pages.to_load for pool in self.pools.pools.values())
            self.running[row] = name, text

    def _advance(self):
        counts, copies = np.zeros(ROWS, np.int32), {each: np.full(ROWS, -1, np.int32) for each in RETENTIONS}
        for row, (name, text) in list(self.running.items()):
            count = min(len(text) - 1 - self.pools.length(name), self.rng.choice([1, 3, BUDGET // ROWS]))
            try:
                for retention, page in self.pools.reserve(name, count).items():
                    copies[retention][row], counts[row] = page, count
            except jkv.KVCacheError:
                self.pools.close(self.running.pop(row)[0])
                self.waiting.append(text)
                self.outcomes["pre-emptions"] += 1
        self.caches = self.pools.swap(self.caches)

        names = [self.running.get(row, [None])[0] for row in range(ROWS)]
        lengths = np.array([0 if name is None else self.pools.length(name) for name in names], np.int32)
        texts = [self.running[row][1][: lengths[row] + 2 + i] for row in range(ROWS) for i in range(counts[row])]
        values = np.resize(np.float32([*map(_value, texts), 0]), BUDGET)[:, None, None].repeat(DIM, 2)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        outs, self.caches = _step(self.caches, copies, self.pools.table(names, 12), lengths, values, starts)
        for retention, out in zip(RETENTIONS, outs):
            expected = [_mean(retention, text) for text in texts]
            np.testing.assert_allclose(np.asarray(out)[: len(texts), 0, 0], expected, atol=0.01)

        for row, (name, text) in list(self.running.items()):
            self.pools.advance(name, text[1 + lengths[row] :][: counts[row]])
            if self.pools.length(name) == len(text) - 1:
                self.pools.close(self.running.pop(row)[0])
