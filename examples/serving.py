"""Continuous batching over a paged cache, written to be copied: `python examples/serving.py`.

Rows that prefill and rows that decode share a step. There are two step shapes, so two compilations.
For a model with layers of several retentions, keep a pool for each, and pass their tables as a mapping.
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
def run_step(model: models.Decoder, caches: Any, table: Any, lengths: Any, tokens: Any, counts: Any) -> Any:
    """Each row's greedy next token. Inside a donated step, `set_pages` copies nothing."""
    caches = jkv.set_pages(caches, table, lengths)
    hidden, caches = model.hidden(tokens, caches, jnp.arange(tokens.shape[1]) < counts[:, None])
    logits = model.logits(hidden[jnp.arange(len(counts)), counts - 1])
    return jnp.where(jnp.isnan(logits).any(-1), -1, logits.argmax(-1)), caches


class Engine:
    def __init__(
        self,
        model: models.Decoder,
        *,
        rows: int,
        context: int,
        num_pages: int,
        page_size: int = 128,
        chunk: int = 128,
        preset: str = "4bit",
        calibration: list[jkv.Calibration] | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        specs = model.cache_specs(context, preset)
        if len(set(specs)) > 1:
            raise ValueError("this engine keeps one pool, so all layers must have one retention")
        self.model, self.chunk, self.stop_tokens = model, chunk, stop_tokens
        self.longest, self.width = min(context, num_pages * page_size), -(-context // page_size)
        self.pool = jkv.PagePool(num_pages, page_size, spec=specs[0])
        self.caches = [
            jkv.init_paged(spec, rows, num_pages=num_pages, page_size=page_size, calibration=own)
            for spec, own in zip(specs, calibration or [None] * len(specs))
        ]
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[int, Request] = {}  # by row, oldest first
        self.rows, self.preemptions = rows, 0

    def submit(self, request: Request) -> None:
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
        tokens = np.zeros((self.rows, self.chunk if max(map(len, feeds.values())) > 1 else 1), np.int32)
        lengths, counts = np.zeros((2, self.rows), np.int32)
        for row, feed in feeds.items():
            tokens[row, : len(feed)], counts[row] = feed, len(feed)
            lengths[row] = self.pool.length(self.running[row])
        table = self.pool.table([self.running.get(row) for row in range(self.rows)], self.width)
        chosen, self.caches = run_step(self.model, self.caches, table, lengths, tokens, counts)

        finished, chosen = [], np.asarray(chosen)
        for row, feed in feeds.items():
            request = self.running[row]
            if chosen[row] < 0:
                jkv.check(self.caches)
                raise FloatingPointError(f"the logits of row {row} are NaN")
            self.pool.advance(request, feed)
            if self.pool.length(request) == len(request.tokens):
                request.output.append(int(chosen[row]))
                if len(request.output) == request.max_new_tokens or chosen[row] in self.stop_tokens:
                    finished.append(self._release(row))
        return finished

    def _admit(self) -> None:
        """Starts waiting requests while the pool could take all that the rows have yet to feed."""
        for row in range(self.rows):
            if row in self.running or not self.waiting:
                continue
            request = self.waiting[0]
            self.pool.open(request, request.tokens, namespace=request.namespace)
            self.running[row] = request
            backlog = (len(each.tokens) - self.pool.length(each) for each in self.running.values())
            if len(self.running) > 1 and sum(n // self.pool.page_size + 1 for n in backlog) > self.pool.free_pages:
                self._release(row)
                return
            self.waiting.popleft()

    def _reserve(self) -> dict[int, list[int]]:
        """Each row's next tokens. When pages run out, the youngest request goes back to wait."""
        feeds = {}
        for row, request in list(self.running.items()):
            while row in self.running and row not in feeds:
                feed = request.tokens[self.pool.length(request) :][: self.chunk]
                try:
                    self.pool.reserve(request, len(feed))
                    feeds[row] = feed
                except jkv.KVCacheError:
                    self.waiting.appendleft(self._release(next(reversed(self.running))))
                    self.preemptions += 1
        return feeds

    def _release(self, row: int) -> Request:
        self.pool.close(request := self.running.pop(row))
        return request


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = models.Tokenizer(name)
    engine = Engine(models.load(name), rows=2, context=256, num_pages=4, chunk=32, stop_tokens=tokenizer.stop_tokens)
    for country in ("France", "Japan", "Kenya"):
        engine.submit(Request(tokenizer.chat(f"What is the capital of {country}?"), max_new_tokens=16))
    for done in engine.run():
        print(tokenizer.decode(done.output))
