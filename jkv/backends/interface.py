"""What a step and the back ends hand each other. The vectors that cross over are in the true basis."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import largest_at, run_of
from jkv.cache.layout import Layout
from jkv.errors import MAX_LENGTH, Fault

# Back ends multiply by a soft cap's reciprocal, which must stay a normal number. No score tells a larger cap from this.
_SOFTCAP_RANGE = (2.0**-100, 2.0**100)


class Options(NamedTuple):
    scale: Any
    softcap: Any
    sinks: Any  # [query_heads]

    @property
    def fault(self) -> Array:
        fault = Fault.BAD_SCALE.where(~jnp.isfinite(self.scale))
        if self.softcap is None:
            return fault
        return Fault.BAD_SOFTCAP.where(~((self.softcap > 0) & (self.softcap < jnp.inf)), fault)

    @property
    def usable_softcap(self) -> Any:
        return None if self.softcap is None else self.softcap.clip(*_SOFTCAP_RANGE)


class Segments(NamedTuple):
    """Runs of a call's tokens, in order, each for one row. Inside a kernel the fields are references, or scalars."""

    rows: Any  # past the last row for none; None if there is a segment for each row
    starts: Any  # the index of the first token
    sizes: Any
    first: Any = None  # the slot of the first token
    faults: Any = None  # of the row, which then takes no part

    @property
    def counts(self) -> Any:
        """The tokens that take part."""
        return jnp.where(self.faults == 0, self.sizes, 0)

    @property
    def last(self) -> Any:
        """The slot of the last of those; -1 if there is none."""
        return jnp.where(self.counts > 0, self.first + self.sizes - 1, -1)

    def at(self, index: Any) -> "Segments":
        own = jax.tree.map(lambda x: x[index], self)
        return own._replace(rows=index) if self.rows is None else own

    def of_rows(self, per_row: Array) -> Array:
        return per_row if self.rows is None else per_row.at[self.rows].get(mode="clip")

    def by_row(self, per_segment: Array, batch: int) -> Array:
        """For numbers that are not negative. A row without a segment gets zero."""
        return per_segment if self.rows is None else largest_at(per_segment, self.rows, batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """A whole call, as one list of tokens. Those that lie in no segment are padding."""

    segments: Segments
    q: Any = None  # [tokens, query_heads, dim]
    tokens: Any = None  # each part of the keys and values, [tokens, heads, dim]
    options: Any = None
    depths: Any = None  # [tokens]: how far each stands past its segment's first slot, unless they are consecutive
    mask: Any = None  # broadcasts to [segments, width, width], and replaces the causal rule among the call's tokens
    # If not 0, a segment starts at each multiple of this. Only such a call has depths or a mask, or does not write.
    width: int = dataclasses.field(default=0, metadata={"static": True})
    writes: bool = dataclasses.field(default=True, metadata={"static": True})
    wants_lse: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def size(self) -> int:
        return jax.tree.leaves((self.q, self.tokens))[0].shape[0]

    @property
    def most(self) -> int:
        """Tokens that a segment may have."""
        return self.width or self.size

    @property
    def is_usual(self) -> bool:
        """Whether it writes tokens, and attends to them causally."""
        return self.q is not None and self.writes and self.mask is None

    def having(self, **fields: Any) -> "Call":
        """With those fields of its segments."""
        return dataclasses.replace(self, segments=self.segments._replace(**fields))

    def only(self, members: Array) -> "Call":
        """Those segments, as a packed call. An index past the last gives an empty one, of no row."""
        own, is_member = self.segments.at(members), members < len(self.segments.sizes)
        own = own._replace(rows=jnp.where(is_member, own.rows, MAX_LENGTH), sizes=own.sizes * is_member)
        return dataclasses.replace(self, segments=own, mask=None, width=0)

    def by_segment(self, arrays: Any) -> Any:
        """From `[tokens, ...]` to `[segments, width, ...]`."""
        return jax.tree.map(lambda x: x.reshape(-1, self.width, *x.shape[1:]), arrays)

    def at(self, arrays: Any, index: Array) -> Any:
        """The tokens at an `index` `[segments, n]` within each segment. One out of range picks some token."""
        return jax.tree.map(lambda x: x.at[self.segments.starts[:, None] + index].get(mode="clip"), arrays)

    def slots_at(self, index: Array) -> Array:
        """Their slots; -1 for those that take no part."""
        slots = self.segments.first[:, None] + (index if self.depths is None else self.at(self.depths, index))
        return jnp.where((index >= 0) & (index < self.segments.counts[:, None]), jnp.maximum(slots, -1), -1)

    @property
    def slots(self) -> Array:
        """`[segments, width]`."""
        return self.slots_at(jnp.arange(self.width, dtype=jnp.int32))

    def per_token(self, per_segment: Any) -> Any:
        """Each token gets that of the last segment that starts no later."""
        if self.width:
            return jax.tree.map(lambda x: x.repeat(self.width, 0), per_segment)
        owners = jnp.maximum(run_of(self.segments.starts, self.size), 0)
        return jax.tree.map(lambda x: x[owners], per_segment)

    @property
    def offsets(self) -> Array:
        """Of each token within its segment; -1 for padding."""
        starts, sizes = self.per_token((self.segments.starts, self.segments.sizes))
        offsets = jnp.arange(self.size, dtype=jnp.int32) - starts
        return jnp.where((offsets >= 0) & (offsets < sizes), offsets, -1)


class Attended(NamedTuple):
    out: Any  # [tokens, query_heads, value_dim], in the dtype of the queries
    lse: Any  # [tokens, query_heads]; perhaps None, unless the call wants it

    @classmethod
    def blank(cls, layout: Layout, q: Array) -> "Attended":
        """That of padding."""
        out = jnp.zeros((*q.shape[:-1], layout.record.values.dim), q.dtype)
        return cls(out, jnp.full(q.shape[:-1], -jnp.inf, jnp.float32))


class Partial(NamedTuple):
    """Attention over some of the tokens: `weighted / total`, with weights `exp(score - peak)`."""

    weighted: Any  # [..., queries, dim]
    total: Any  # [..., queries]
    peak: Any


class Visible(NamedTuple):
    """Which of a row's slots some queries see: those below `end` that are kept or at least `low`.

    They see exact copies from `high` on, and of the first tokens. All else they see as codes.
    """

    low: Any
    high: Any
    end: Any

    @classmethod
    def of(cls, layout: Layout, slots: Any, oldest_exact: Any) -> "Visible":
        """That of queries at those slots, once their own tokens are in the cache. The slot -1 sees nothing."""
        exact_from = jnp.maximum(layout.first_recent(slots), oldest_exact)
        return cls(layout.first_visible(slots), jnp.minimum(exact_from, slots + 1), slots + 1)

    def before(self, end: Any) -> "Visible":
        return Visible(self.low, jnp.minimum(self.high, end), jnp.minimum(self.end, end))

    def sees_copy(self, layout: Layout, slots: Any) -> Any:
        """An empty cell has the slot -1."""
        is_exact = (slots < layout.exact.first) | (slots >= self.high)
        return (slots >= 0) & layout.in_range(slots, self.low, self.end) & is_exact


def flat(arrays: Any) -> Any:
    """From `[segments, width, ...]` to `[tokens, ...]`."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)
