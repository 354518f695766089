"""Random requests with forks, drafts, pre-emption and spills, through real paged caches and against plain attention.

A token's value is a hash of the whole text up to it, and queries are zero, so a page of any other text shows in the
mean that attention gives. With slips, a step may leave out a call or use an old table, and a row may then give NaN.
`benchmarks/serving.py` runs this at length.
"""

import collections
import dataclasses
import itertools
import random
import zlib

import jax
import numpy as np

import jkv

RETENTIONS = (jkv.Full(48), jkv.Window(6, keep=1), jkv.Chunked(8))
ROWS, PAGE, PAGES, BUDGET, DIM, DRAFTS = 4, 4, 18, 32, 4, 2
SLIPS = ("no set_pages", "stale table", "no step", "no advance", "no reserve", "no swap", "no trim of the pool")
_set_pages, _trim = jax.jit(jkv.set_pages), jax.jit(jkv.trim)


@jax.jit
def _attend(caches, values, starts, rows):
    outs, caches = zip(*(jkv.attend_packed(c, 0 * values, 0 * values, values, starts, rows=rows) for c in caches))
    return outs, list(caches)


def _value(text):
    return zlib.crc32(repr(text).encode()) % 1000


def _mean(retention, text):
    """The text begins with its namespace."""
    p = len(text) - 2
    first = [0, p - 5, p // 8 * 8][RETENTIONS.index(retention)]
    return np.mean([_value(text[: t + 2]) for t in range(p + 1) if t >= first or t < retention.keep])


@dataclasses.dataclass(eq=False)
class Request:
    text: list
    done: int = 0  # as the caller counts, whatever the pool has heard
    may_fork: bool = True  # a fork of a trimmed row looks just like a trim of a forked one


class Simulation:
    def __init__(self, seed, slips=0.0):
        specs = [jkv.CacheSpec(num_kv_heads=1, head_dim=DIM, retention=each, rollback=DRAFTS) for each in RETENTIONS]
        self.caches = [jkv.init_paged(spec, ROWS, num_pages=PAGES, page_size=PAGE, max_length=48) for spec in specs]
        self.store = jkv.PageStore(self.caches, 60_000, model="hash")
        self.pools, self.rng, self.slips = jkv.PagePools(self.caches, store=self.store), random.Random(seed), slips
        self.prefixes = [self.rng.choices(range(9), k=self.rng.randrange(4, 24)) for _ in range(6)]
        self.running, self.waiting, self.outcomes = [], collections.deque(), collections.Counter()
        self.namespaces, self.table, self.rows = "ab", None, np.arange(ROWS, dtype=np.int32)

    def run(self, requests):
        for _ in range(requests):
            self.waiting.append([self.rng.choice(self.namespaces), *self.rng.choice(self.prefixes), *self._ending()])
        for step in itertools.count(1):
            if not (self.waiting or self.running):
                break
            self._admit()
            slip = self.rng.choice(SLIPS) if step % 3 == 0 and self.rng.random() < self.slips else None
            try:
                self._step(slip)
            except jkv.KVCacheError:
                assert self.slips
                self.outcomes[f"refused {slip}"] += 1
                for request in list(self.running):
                    self._close(request)
        if not self.slips:
            jkv.check(self.caches)
        assert self.pools.free_pages == PAGES and self.store.nbytes <= self.store.budget
        return self.outcomes

    def _ending(self):
        return self.rng.choices(range(3), k=self.rng.randrange(1, 12))

    def _close(self, request):
        self.running.remove(request)
        self.pools.close(request)

    def _admit(self):
        if len(self.running) == ROWS:
            return
        parents = [each for each in self.running if 0 < each.done < 30 and each.may_fork]
        if parents and self.rng.random() < 0.15:
            parent = self.rng.choice(parents)
            child = Request(parent.text[: 1 + parent.done] + self._ending(), parent.done)
            try:
                self.pools.fork(parent, child)
                self.running.append(child)
                self.outcomes["forks"] += 1
            except jkv.KVCacheError:
                assert self.slips
        elif self.waiting:
            self.running.append(request := Request(text := self.waiting.popleft()))
            request.done = self.pools.open(request, text[1:], namespace=text[0])
            self.outcomes["hits"] += request.done > 0
            self.outcomes["loads"] += any(ledger.pages.to_load for ledger in self.pools._ledgers.values())

    def _feeds(self, slip):
        """Some of each request's tokens, and perhaps drafts that will be rejected. Some requests sit out."""
        feeds = {}
        for request in list(self.running):
            feed = request.text[1 + request.done :][: self.rng.choice([0, 1, 1, 3, BUDGET // ROWS - DRAFTS])]
            drafts = [99] * self.rng.choice([0, 0, DRAFTS]) if feed else []
            try:
                self.pools.reserve(request, 0 if slip == "no reserve" else len(feed + drafts))
                feeds[request] = feed, drafts
            except jkv.KVCacheError:
                self._close(request)
                self.waiting.append(request.text)
                self.outcomes["pre-emptions"] += 1
        return feeds

    def _step(self, slip):
        feeds = self._feeds(slip)
        lines = [each if feeds[each][0] or self.rng.random() < 0.5 else None for each in feeds]
        lines += [None] * (ROWS - len(lines))
        if self.rng.random() < 0.3:
            self.rows = np.int32(self.rng.sample(range(ROWS), ROWS))
        rows = np.where([each is not None or self.rng.random() < 0.5 for each in lines], self.rows, -1)
        if slip != "no swap":
            self.caches = self.pools.swap(self.caches)
        stale, self.table = self.table, self.pools.table(lines)
        if slip != "no set_pages":
            self.caches = _set_pages(self.caches, stale if stale and slip == "stale table" else self.table, rows=rows)

        fed = [[] if each is None else feeds[each][0] + feeds[each][1] for each in lines]
        texts = [each.text[: 1 + each.done] + own[: i + 1] for each, own in zip(lines, fed) for i in range(len(own))]
        starts, refused = np.cumsum([0, *map(len, fed)], dtype=np.int32), np.zeros(len(texts), bool)
        if slip != "no step":
            values = np.resize(np.float32([*map(_value, texts), 0]), BUDGET)[:, None, None].repeat(DIM, 2)
            outs, self.caches = _attend(self.caches, values, starts, rows)
            for retention, out in zip(RETENTIONS, outs):
                out, expected = np.asarray(out)[: len(texts), 0, 0], np.array([_mean(retention, x) for x in texts])
                refused |= np.isnan(out) & (self.slips > 0)
                np.testing.assert_allclose(out[~refused], expected[~refused], atol=0.01)
        self.outcomes["right"] += int((~refused).sum())

        rejected = np.zeros(ROWS, np.int32)
        for request, row, start, end in zip(lines, rows, starts, starts[1:]):
            if refused[start:end].any():
                self.outcomes[f"refused {slip}"] += 1
                self._close(request)
            elif start < end:
                rejected[row] = self._advance(request, *feeds[request], slip)
        if slip != "no step":
            self.caches = _trim(self.caches, rejected)

    def _advance(self, request, feed, drafts, slip):
        """Gives how many tokens the device is to trim. The pool hears of drafts in any of three ways."""
        # The last leaves a reservation over, which a stale table could rightly use.
        way = (
            "both"
            if slip == "no trim of the pool"
            else self.rng.choice(["both", "pool", "neither"][: 3 - bool(self.slips)])
        )
        if slip != "no advance":
            self.pools.advance(request, feed if way == "neither" else feed + drafts)
        if drafts and way != "neither" and slip != "no trim of the pool":
            self.pools.trim(request, len(drafts))
        request.done, request.may_fork = request.done + len(feed), slip != "no trim of the pool"
        if request.done == len(request.text) - 1:
            self._close(request)
        return len(drafts) * (way == "both")
