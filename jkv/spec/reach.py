"""Which tokens a query sees, which of them unquantized, and which a row holds: the rules that a spec alone decides."""

import dataclasses
from typing import Any

from jkv.encodings import Dense
from jkv.errors import MAX_LENGTH
from jkv.spec.layer import CacheSpec, Exact
from jkv.spec.retention import Full, Integers, at_least


@dataclasses.dataclass(frozen=True)
class Reach:
    """Its methods take slots as Python, NumPy or JAX integers, inside kernels too.

    A retention speaks of positions. In a ring they equal the slots, and `Full` sees every slot.
    """

    spec: CacheSpec

    @property
    def is_ring(self) -> bool:
        return not isinstance(self.spec.retention, Full)

    @property
    def keep(self) -> int:
        return self.spec.retention.keep

    @property
    def span(self) -> int:
        """The most tokens that a row holds beyond the kept ones."""
        return self.spec.retention.span + (self.spec.rollback if self.is_ring else 0)

    @property
    def max_length(self) -> int:
        return MAX_LENGTH if self.is_ring else self.span

    @property
    def exact(self) -> Exact:
        return self.spec.exact or Exact(0, 0)

    @property
    def recent_cells(self) -> int:
        """The most exact copies that a row holds beyond the first ones."""
        return self.exact.recent + self.spec.rollback if self.exact.recent else 0

    @property
    def exact_cells(self) -> int:
        return self.exact.first + self.recent_cells

    @property
    def is_lossy(self) -> bool:
        return not all(type(x.encoding) is Dense for x in (self.spec.key_format, self.spec.value_format))

    def recent_cell(self, slot: Any) -> Any:
        """Where a token lies in the ring of exact copies."""
        return slot % self.recent_cells

    def first_visible(self, query: Integers) -> Integers:
        return self.spec.retention.first_visible(query)

    def in_range(self, tokens: Any, low: Any, high: Any) -> Any:
        """Whether each token is below `high`, and either kept or at least `low`."""
        after = (tokens >= low) | (tokens < self.keep) if self.keep else tokens >= low
        return after & (tokens < high)

    def sees(self, query: Any, tokens: Any) -> Any:
        return self.in_range(tokens, self.first_visible(query), query + 1)

    def oldest_needed(self, query: Integers) -> Integers:
        """The oldest token that a query sees, the kept ones aside."""
        return at_least(self.first_visible(query), self.keep)

    def oldest_query(self, length: Integers) -> Integers:
        """The oldest query whose view a row must have whole after a trim to `length`.

        That is its newest token's. With no rollback it is the next one's, which lets a ring take back one token.
        """
        return length - (self.spec.rollback > 0)

    def first_recent(self, query: Integers) -> Integers:
        """From here on, a query sees tokens unquantized."""
        return query + 1 - self.exact.recent

    def is_exact(self, query: Any, tokens: Any) -> Any:
        """For a spec with `exact`, whether the query sees the tokens unquantized."""
        return (tokens < self.exact.first) | (tokens >= self.first_recent(query))

    @property
    def coded_from(self) -> int:
        """The first slot whose query sees a code. In a tiny window none does, nor in a dense cache."""
        is_tiny = self.is_ring and self.spec.retention.span <= self.exact.recent and self.keep <= self.exact.first
        return min(self.exact.first + self.exact.recent, MAX_LENGTH) if self.is_lossy and not is_tiny else MAX_LENGTH

    def oldest_held(self, length: Integers) -> Integers:
        """The oldest token, the kept ones aside, that a row still has room for once it has reached `length`."""
        return at_least(length - self.span, 0)

    def oldest_exact_held(self, length: Integers) -> Integers:
        """The same for the exact copies of recent tokens."""
        return at_least(length - self.recent_cells, 0)
