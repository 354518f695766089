"""Continuous batching with packed steps over a paged cache, written to be copied: `python examples/serving.py`.

A step has a budget of tokens, which requests that decode and requests that prefill share.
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
    forks: list["Request"] = dataclasses.field(default_factory=list)  # they go on from the same prompt, sampled anew
    temperature: float = 0.0
    output: list[int] = dataclasses.field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output


@functools.partial(jax.jit, donate_argnums=1)
def run_layer(block: Any, cache: jkv.KVCache, x: Any, table: Any, starts: Any, positions: Any) -> Any:
    """Put your own layer's code in the place of `project` and `finish`. Under donation, `set_pages` copies nothing."""
    q, k, v = (each[0] for each in block.project(x, positions))
    out, cache = jkv.attend_packed(jkv.set_pages(cache, table), q, k, v, starts)
    return block.finish(x, out), cache


last_logits = jax.jit(lambda model, x, starts: model.logits(x[0, jnp.maximum(starts[1:] - 1, 0)]))


class Engine:
    def __init__(
        self, model: models.Decoder, caches: list[jkv.KVCache], budget: int = 256, stop_tokens: Collection[int] = ()
    ) -> None:
        self.model, self.caches, self.stop_tokens, self.rows = model, caches, stop_tokens, len(caches[0].lengths)
        self.pools = jkv.PagePools(caches, store=jkv.PageStore(caches, "1GiB", model="this engine's"))
        self.sizes = sorted({self.rows, max(self.rows, budget // 8), max(self.rows, budget)})  # each compiles once
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []  # oldest first; their exact tokens follow them from row to row
        self.rng, self.preemptions = np.random.default_rng(0), 0

    def run(self, *requests: Request) -> Iterator[Request]:
        """Yields requests as they finish."""
        self.waiting += requests
        while self.waiting or self.running:
            yield from self.step()

    def step(self) -> Iterator[Request]:
        while self.waiting and len(self.running) < self.rows and self._has_room_for(self.waiting[0]):
            self.running.append(request := self.waiting.popleft())
            self.pools.open(request, request.tokens, namespace=request.namespace)
        feeds, table = self._prepare()
        for request, feed, logits in zip(list(self.running), feeds, self.forward(feeds, table)):
            if np.isnan(logits).any():
                jkv.check(self.caches)
                raise FloatingPointError("the logits are NaN")
            self.pools.advance(request, feed)
            if self.pools.length(request) == len(request.tokens):
                while request.forks and len(self.running) < self.rows:
                    self.running.append(fork := request.forks.pop())
                    self.pools.fork(request, fork)
                    yield from self._choose(fork, logits)
                while request.forks:  # with no row free, they hit the prompt's pages later
                    self.waiting.appendleft(request.forks.pop())
                yield from self._choose(request, logits)

    def forward(self, feeds: list[list[int]], table: Any) -> np.ndarray:
        """A call for each layer, so that like layers compile once between them."""
        starts = np.cumsum([0, *map(len, feeds)], dtype=np.int32)
        tokens, positions = np.zeros((2, 1, next(n for n in self.sizes if n >= starts[-1])), np.int32)
        for request, feed, start in zip(self.running, feeds, starts):
            tokens[0, start : start + len(feed)] = feed
            positions[0, start : start + len(feed)] = self.pools.length(request) + np.arange(len(feed))
        x, table = self.model.embed(tokens), jax.device_put(table)
        for i, (block, cache) in enumerate(zip(self.model.layers, self.caches)):
            x, self.caches[i] = run_layer(block, cache, x, table[cache.spec.retention], starts, positions)
        return np.asarray(last_logits(self.model, x, starts))

    def _has_room_for(self, request: Request) -> bool:
        backlog = [len(each.tokens) - self.pools.length(each) for each in self.running]
        return not backlog or self.pools.has_room([*backlog, len(request.tokens)])

    def _prepare(self) -> tuple[list[list[int]], Any]:
        """Each row's next tokens: one, and what the budget has left. If pages run out, the youngest waits again."""
        while True:
            feeds, spare, idle = [], self.sizes[-1] - len(self.running), self.rows - len(self.running)
            for request in self.running:
                feeds.append(request.tokens[self.pools.length(request) :][: 1 + spare])
                spare -= len(feeds[-1]) - 1
            feeds += [[]] * idle
            try:
                self.caches, table = self.pools.prepare(self.caches, self.running + [None] * idle, [*map(len, feeds)])
                return feeds, table
            except jkv.KVCacheError as error:
                if error.field != "num_pages" or len(self.running) == 1:
                    raise
                self.pools.close(youngest := self.running.pop())
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _choose(self, request: Request, logits: np.ndarray) -> Iterator[Request]:
        request.output.append(int(np.argmax(logits + request.temperature * self.rng.gumbel(size=len(logits)))))
        if len(request.output) >= request.max_new_tokens or request.output[-1] in self.stop_tokens:
            self.running.remove(request)
            self.pools.close(request)
            yield request


def paged_caches(model: models.Decoder, preset: str, rows: int, context: int, **pages: int) -> list[jkv.KVCache]:
    """A pool cannot calibrate itself, since a page must mean the same to every request."""
    specs = model.cache_specs(context, preset)
    calibrations = models.calibrate(model, max_tokens=context) if specs[0].key_format.encoding.rotated else None
    each = zip(specs, calibrations or [None] * len(specs))
    return [jkv.init_paged(spec, rows, max_length=context, calibration=own, **pages) for spec, own in each]


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = models.load(name), models.Tokenizer(name)
    engine = Engine(model, paged_caches(model, "4bit", rows=3, context=256, num_pages=8), 64, tokenizer.stop_tokens)
    france, story = map(tokenizer.chat, ("What is the capital of France?", "Begin a story about a fox."))
    for done in engine.run(Request(france, 16), Request(story, 16, forks=[Request(story, 16, temperature=0.8)])):
        print(tokenizer.decode(done.output))
