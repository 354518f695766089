"""Small helpers for arrays and for tracing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jkv.errors import KVCacheError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_FEW_PAIRS, _MOST_PAIRS = 2**18, 2**26


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs `function` under JAX's default rules of promotion. A caller's strict modes are for the caller's code."""

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **keywords)

    return run


@jax.custom_jvp
def without_gradient(x: Result) -> Result:
    """Marks what goes into a cache, where bitcasts would turn a gradient to zero without a word."""
    return x


@without_gradient.defjvp
def _refuse_gradient(primals: object, tangents: object) -> Any:
    raise KVCacheError("a cache has no gradient; train without one, on jkv.roundtrip(x, format)", "gradient")


def pick(x: Array, index: Array) -> Array:
    """`x[b, index[b]]` for each row `b`; an index out of range picks some entry."""
    return jax.vmap(lambda row, i: row.at[i].get(mode="clip", wrap_negative_indices=False))(x, index)


def where(condition: Any, chosen: Any, other: Any) -> Any:
    """For rules that serve the host too, where nothing may be compiled."""
    return (jnp if isinstance(condition, Array) else np).where(condition, chosen, other)


def where_rows(rows: Array, chosen: ArrayLike, other: Array) -> Array:
    """`jnp.where` with a condition for each entry of the leading axes."""
    return jnp.where(rows.reshape(rows.shape + (1,) * (other.ndim - rows.ndim)), chosen, other)


def replicated(x: Array) -> Array:
    """Over any explicit mesh axes, which cannot be indexed."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def only_if(condition: Array, change: Callable[[Result], Result], state: Result) -> Result:
    """As a loop of one turn or none, since XLA would copy the arrays that pass through a `cond`."""
    return lax.while_loop(lambda x: x[0], lambda x: (jnp.bool_(False), change(x[1])), (condition, state))[1]


def settled(read: Callable[[], Result], count: Array) -> Result:
    """`read()`, finished before any of it is used. `count` is a traced number that is not negative.

    On a CPU, XLA drops barriers. It may then read an array after a write to it, and so copy the whole array first.
    """
    return lax.cond(count >= 0, read, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(read)))


def at_least_two(indices: Any, filler: Any) -> Any:
    """XLA turns a gather by one index into a slice and fuses that into its readers. A later write then needs a copy."""
    return indices if len(indices) > 1 else jnp.append(indices, jnp.int32(filler))


def take_rows(x: Array, rows: Array) -> Array:
    """A row out of range stands for the nearest one."""
    return lax.optimization_barrier(x.at[at_least_two(rows, rows[0])].get(mode="clip"))[: len(rows)]


def put_rows(whole: Array, rows: Array, own: Array) -> Array:
    """Leaves out the rows past the last."""
    return whole.at[at_least_two(rows, len(whole))].set(own, mode="drop")


def zero_after(read: Array) -> Array:
    """A zero for each row, which XLA cannot know before it has computed `read`. On a CPU, a barrier is not enough."""
    return (read.reshape(len(read), -1)[:, 0] < -jnp.inf).astype(jnp.int32)


def _by_pairs(pairs: int, compare: Callable[[], Array], otherwise: Callable[[], Array]) -> Array:
    """Comparing all pairs is one launch, where a sort or a scatter takes several. An accelerator affords many."""
    if pairs <= _FEW_PAIRS:
        return compare()
    return lax.platform_dependent(cpu=otherwise, default=compare) if pairs <= _MOST_PAIRS else otherwise()


def run_of(starts: Array, count: int) -> Array:
    """For each index below `count`, the last of some ascending `starts` that is not above it; -1 if none."""
    return _by_pairs(
        len(starts) * count,
        lambda: (starts <= jnp.arange(count, dtype=jnp.int32)[:, None]).sum(1, jnp.int32) - 1,
        lambda: jnp.zeros(count, jnp.int32).at[jnp.maximum(starts, 0)].add(1, mode="drop").cumsum() - 1,
    )


def largest_at(values: ArrayLike, index: Array, count: int) -> Array:
    """For each index below `count`, the largest of the int32 values that go to it, and at least 0."""
    return _by_pairs(
        len(index) * count,
        lambda: jnp.where(index == jnp.arange(count, dtype=jnp.int32)[:, None], values, 0).max(1, initial=0),
        lambda: jnp.zeros(count, jnp.int32).at[index].max(values, mode="drop"),
    )


def repeated(ids: Array, then: Any = True, otherwise: Any = False, least: Array | None = None) -> Array:
    """For each of a list of ids, whether another is the same, or one of two values of which `then` is not the lesser.

    -1 is no id. A choice that is made afterwards would be another launch, and so would a maximum with `least`,
    which has any number of values for each id.
    """

    def largest(found: Array) -> Array:
        return (found if least is None else jnp.concatenate([found, least], 1)).max(1)

    def by_sorting() -> Array:
        ordered, order = lax.sort_key_val(ids, lax.iota(jnp.int32, len(ids)))
        same = (ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)
        found = jnp.pad(same, (0, 1)) | jnp.pad(same, (1, 0))
        found = jnp.zeros(len(ids), bool).at[order].set(found, unique_indices=True)
        return largest(jnp.where(found, then, otherwise)[:, None])

    def by_comparing() -> Array:
        is_same = (ids[:, None] == ids) & (ids >= 0) & ~jnp.eye(len(ids), dtype=bool)
        return largest(jnp.where(is_same, jnp.asarray(then)[..., None], jnp.asarray(otherwise)[..., None]))

    return _by_pairs(len(ids) ** 2, by_comparing, by_sorting)


def largest_divisor(n: int, most: int) -> int:
    """At least 1."""
    return max(i for i in range(1, max(1, min(n, most)) + 1) if n % i == 0)


def unraveled(index: Array, shape: Sequence[int]) -> list[Array]:
    """A flat index as one for each axis. A negative one stays negative on some axis."""
    inner = []
    for size in shape[:0:-1]:
        index, own = lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))
        inner.append(own)
    return [index, *inner[::-1]]


def div(a: Any, b: Any) -> Any:
    """`a // b` for an `a` that is not negative, which in a kernel is one operation and not several."""
    return lax.div(a, b if isinstance(b, Array) else a.dtype.type(b)) if isinstance(a, Array) else a // b


def ceil_div(a: Any, b: Any) -> Any:
    return div(a + (b - 1), b)


def largest_copy(array: Any) -> np.ndarray:
    """`on_host`, where the copies that this host's devices have of a part may differ."""
    found = np.array(on_host(array))
    for shard in getattr(array, "addressable_shards", [])[1:]:
        found[shard.index] = np.maximum(found[shard.index], np.asarray(shard.data))
    return found


def on_host(array: Any) -> np.ndarray:
    """Also for an array that spans several processes, all of which must call this."""
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=True))
