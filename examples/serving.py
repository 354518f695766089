"""Continuous batching with packed steps over a paged cache, written to be copied: `python examples/serving.py`.

A step has a budget of tokens, which rows that decode and rows that prefill share. It compiles for three sizes.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jkv
from jkv import models


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    namespace: str = ""  # requests share prefixes only within one
    output: list[int] = dataclasses.field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output


@functools.partial(jax.jit, donate_argnums=1)
def run_layer(block: Any, cache: jkv.KVCache, x: Any, table: Any, lengths: Any, starts: Any, positions: Any) -> Any:
    """Put your own layer's code in the place of `project` and `finish`. Under donation, `set_pages` copies nothing."""
    q, k, v = (each[0] for each in block.project(x, positions))
    out, cache = jkv.attend_packed(jkv.set_pages(cache, table, lengths), q, k, v, starts)
    return block.finish(x, out), cache


@jax.jit
def choose(model: models.Decoder, x: Any, starts: Any) -> Any:
    """Each row's greedy next token, or -1 if its logits are NaN."""
    logits = model.logits(x[0, starts[1:] - 1])
    return jnp.where(jnp.isnan(logits).any(-1), -1, logits.argmax(-1))


class Engine:
    def __init__(
        self,
        model: models.Decoder,
        *,
        rows: int,
        context: int,
        num_pages: int,
        page_size: int = 128,
        budget: int = 256,  # tokens in a step
        preset: str = "4bit",
        calibration: list[jkv.Calibration] | None = None,
        stop_tokens: Collection[int] = (),
        host_bytes: int = 0,  # for evicted prefixes
    ) -> None:
        specs = model.cache_specs(context, preset)
        if calibration is None and specs[0].key_format.encoding.rotated:  # a pool cannot calibrate itself
            calibration = models.calibrate(model, max_tokens=context)
        self.caches = [
            jkv.init_paged(spec, rows, num_pages=num_pages, page_size=page_size, max_length=context, calibration=own)
            for spec, own in zip(specs, calibration or [None] * len(specs))
        ]
        store = jkv.PageStore(self.caches, host_bytes, model="this engine's") if host_bytes else None
        self.pools = jkv.PagePools(self.caches, store=store)
        self.model, self.rows, self.stop_tokens = model, rows, stop_tokens
        self.sizes = sorted({rows, max(rows, budget // 8), max(rows, budget)})
        self.longest, self.width = min(context, num_pages * page_size), -(-context // page_size)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[int, Request] = {}  # by row, oldest first
        self.preemptions = 0

    def submit(self, request: Request) -> None:
        request.prompt = [int(token) for token in request.prompt]
        if not all(0 <= token < self.model.config.vocab_size for token in request.prompt):
            raise ValueError("a token of the prompt is outside the vocabulary")
        if not request.prompt or not 0 < request.max_new_tokens <= self.longest - len(request.prompt):
            raise ValueError(f"a request needs a prompt and an answer, of at most {self.longest} tokens in all")
        self.waiting.append(request)

    def run(self) -> Iterator[Request]:
        """Yields requests as they finish."""
        while self.waiting or self.running:
            yield from self.step()

    def step(self) -> list[Request]:
        self._admit()
        feeds = self._reserve()
        self.caches = self.pools.swap(self.caches)
        requests = [self.running.get(row) for row in range(self.rows)]
        lengths = np.array([self.pools.length(each) if each else 0 for each in requests], np.int32)
        table = self.pools.table(requests, self.width)
        chosen, finished = self.forward([feeds.get(row, []) for row in range(self.rows)], table, lengths), []
        for row, feed in feeds.items():
            request = self.running[row]
            if chosen[row] < 0:
                jkv.check(self.caches)
                raise FloatingPointError(f"the logits of row {row} are NaN")
            self.pools.advance(request, feed)
            if self.pools.length(request) == len(request.tokens):
                request.output.append(int(chosen[row]))
                if len(request.output) == request.max_new_tokens or chosen[row] in self.stop_tokens:
                    finished.append(self._release(row))
        return finished

    def forward(self, feeds: list[list[int]], table: Any, lengths: np.ndarray) -> np.ndarray:
        """A call for each layer, so that like layers compile once between them."""
        starts = np.cumsum([0, *map(len, feeds)], dtype=np.int32)
        tokens, positions = np.zeros((2, 1, next(n for n in self.sizes if n >= starts[-1])), np.int32)
        for feed, start, length in zip(feeds, starts, lengths):
            tokens[0, start : start + len(feed)] = feed
            positions[0, start : start + len(feed)] = range(length, length + len(feed))
        x = self.model.embed(tokens)
        for i, (block, cache) in enumerate(zip(self.model.layers, self.caches)):
            x, self.caches[i] = run_layer(block, cache, x, table[cache.spec.retention], lengths, starts, positions)
        return np.asarray(choose(self.model, x, starts))

    def _admit(self) -> None:
        """Starts waiting requests while the pools could take all that the rows have yet to feed."""
        for row in range(self.rows):
            if row in self.running or not self.waiting:
                continue
            request = self.waiting[0]
            self.pools.open(request, request.tokens, namespace=request.namespace)
            self.running[row] = request
            backlog = [len(each.tokens) - self.pools.length(each) for each in self.running.values()]
            if len(backlog) > 1 and not self.pools.has_room(backlog):
                self._release(row)
                return
            self.waiting.popleft()

    def _reserve(self) -> dict[int, list[int]]:
        """Each row's next tokens: one, and what the budget has left. If pages run out, the youngest waits again."""
        feeds, spare = {}, self.sizes[-1] - len(self.running)
        for row, request in list(self.running.items()):
            while row in self.running and row not in feeds:
                feed = request.tokens[self.pools.length(request) :][: 1 + spare]
                try:
                    self.pools.reserve(request, len(feed))
                    feeds[row], spare = feed, spare + 1 - len(feed)
                except jkv.KVCacheError:
                    self.waiting.appendleft(self._release(next(reversed(self.running))))
                    self.preemptions += 1
        return feeds

    def _release(self, row: int) -> Request:
        self.pools.close(request := self.running.pop(row))
        return request


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = models.Tokenizer(name)
    engine = Engine(models.load(name), rows=2, context=256, num_pages=8, budget=64, stop_tokens=tokenizer.stop_tokens)
    for country in ("France", "Japan", "Kenya"):
        engine.submit(Request(tokenizer.chat(f"What is the capital of {country}?"), max_new_tokens=16))
    for done in engine.run():
        print(tokenizer.decode(done.output))
