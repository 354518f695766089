"""What a pool hands to `set_pages`: a table of page ids, and all that the device needs to check it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def _marks() -> Iterator[int]:
    """Odd int32s that count up and wrap around, so none is 0. All pools draw on them, since any may meet a cache."""
    return map(lambda n: (2 * n + 1 + 2**31) % 2**32 - 2**31, itertools.count())  # noqa: C417 (safe between threads)


STAMPS, SERIALS = _marks(), _marks()


class Terms(NamedTuple):
    """Of the request in one line of a table."""

    serial: Any  # a later line has a greater one
    shard: Any
    text: Any = 0  # names the request's tokens for as long as they only grow; 0 in an idle line
    length: Any = 0
    limit: Any = 0  # the length up to which it has reserved
    is_new: Any = True  # it has written nothing yet
    source: Any = -1  # the page that the one of its next token is to be copied from
    source_stamp: Any = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """It passes through `jit`, and serves as its `ids` wherever an array is wanted.

    A page gets a new stamp whenever its pool gives it to another text. The device records the stamp under which
    a page was written, so it can tell a request's own tokens from what an earlier one left there.
    """

    ids: Any  # int32 [lines, width]
    stamps: Any  # the same
    terms: Any  # int32 [lines, fields of Terms]
    page_size: int = dataclasses.field(metadata={"static": True})
    num_pages: int = dataclasses.field(metadata={"static": True})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.ids, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.ids)

    def __array_function__(self, function: Callable, types: Any, arguments: tuple, keywords: dict) -> Any:
        """The tables of several shards stay complete when they are joined."""
        joins = function in (np.concatenate, np.vstack) and not any((*arguments[1:], *keywords.values()))
        if joins and all(isinstance(each, Table) for each in arguments[0]):
            return jax.tree.map(lambda *leaves: np.concatenate(leaves), *arguments[0])
        arguments, keywords = jax.tree.map(
            lambda x: x.ids if isinstance(x, Table) else x, (arguments, keywords), is_leaf=lambda x: type(x) is Table
        )
        return function(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("ids", "aval"):
            raise AttributeError(name)
        return getattr(self.ids, name)


def _forward(name: str) -> None:
    def method(self: Table, *others: Any) -> Any:
        return getattr(self.ids, name)(*(x.ids if isinstance(x, Table) else x for x in others))

    setattr(Table, name, method)


for _name in "len iter getitem setitem eq ne lt le gt ge neg add radd sub rsub mul rmul floordiv mod".split():  # noqa: SIM905
    _forward(f"__{_name}__")
