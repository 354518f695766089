"""What a step and the back ends hand each other. The vectors that cross over are in the true basis."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.errors import MAX_LENGTH

# The most tokens of a row that a back end gets at once; longer calls run in chunks.
CHUNK = 128


class Target(NamedTuple):
    """What a call is being lowered for."""

    platform: str | None  # as a device names it; None if jkv has no back end for it
    is_export: bool
    is_partitioned: bool  # whether it is left to the compiler to split the call over devices


class Partial(NamedTuple):
    """Attention over some of the tokens: `weighted / total`, with weights `exp(score - peak)`."""

    weighted: Any  # [batch, heads, queries, dim]
    total: Any  # [batch, heads, queries]
    peak: Any


class Sight(NamedTuple):
    """Which of a cache's slots some queries see: those below `end` that are kept or at least `low`.

    They see exact copies from `high` on, and of the first tokens. All else they see as codes.
    """

    low: Any
    high: Any
    end: Any

    def sees_copy(self, layout: Layout, slots: Any) -> Any:
        """An empty cell has the slot -1."""
        is_exact = (slots < layout.exact.first) | (slots >= self.high)
        return (slots >= 0) & layout.in_range(slots, self.low, self.end) & is_exact


class Queries(NamedTuple):
    """The queries of each KV head lie side by side, token after token."""

    vectors: Array  # [batch, heads, tokens * group, dim], in the caller's dtype and not yet scaled
    sight: Sight  # [batch, tokens]; padding sees nothing
    scale: Array
    softcap: Array | None
    sinks: Array | None  # [heads, tokens * group]

    @property
    def scaled(self) -> Array:
        return self.vectors.astype(jnp.float32) * self.scale

    @property
    def tokens(self) -> int:
        return self.sight.low.shape[1]

    @property
    def of_rows(self) -> Sight:
        """`[batch]`: what any of a row's queries sees."""
        if self.tokens == 1:
            return Sight(*(x[:, 0] for x in self.sight))
        low, high, end = self.sight
        return Sight(jnp.where(end > 0, low, MAX_LENGTH).min(1), high.max(1), end.max(1))

    @property
    def coded_ranges(self) -> tuple[Array, Array]:
        """`low` and `high`, for each query."""
        return self.for_each(self.sight.low), self.for_each(self.sight.high)

    def before(self, ends: Array) -> "Queries":
        """Seeing only the slots below each row's end."""
        low, high, end = self.sight
        return self._replace(sight=Sight(low, jnp.minimum(high, ends[:, None]), jnp.minimum(end, ends[:, None])))

    def unpadded(self, result: Partial) -> Partial:
        """Without the rows that a kernel has added after the queries."""
        return Partial(*(x[:, :, : self.vectors.shape[2]] for x in result))

    def for_each(self, per_token: Array) -> Array:
        """From `[batch, tokens, ...]` to `[batch, queries, ...]`."""
        return per_token.repeat(self.vectors.shape[2] // self.tokens, 1)


class Unquantized(NamedTuple):
    """Tokens that queries see as float32."""

    tokens: Parts  # [batch, tokens, heads, dim]
    seen: Array  # [batch, query tokens, tokens]


class Own(NamedTuple):
    """Tokens that are not in the cache, or not yet."""

    tokens: Parts  # rounded to their logical dtypes
    decoded: Parts | None  # what their codes will give; None where no query can tell the two apart
    slots: Array

    def as_seen(self, layout: Layout, seen: Array, is_exact: Array) -> list[Unquantized]:
        """Both masks are `[batch, query tokens, tokens]`."""
        if self.decoded is None or layout.spec.exact is None:
            return [Unquantized(self.decoded or self.tokens, seen)]
        return [Unquantized(self.decoded, seen & ~is_exact), Unquantized(self.tokens, seen & is_exact)]
