"""Which saved layer goes where in a caller's pytree."""

import re
from typing import Any, NamedTuple

import jax
import numpy as np

from jkv.cache.kvcache import is_cache
from jkv.cache.trees import tree_of
from jkv.errors import KVCacheError


class Spot(NamedTuple):
    """One layer of a pytree: a cache, a layer of a stack, or a plain array."""

    leaf: str
    node: Any
    place: tuple[int, ...]  # in the stack

    @property
    def name(self) -> str:
        return ".".join([self.leaf, *map(str, self.place)])


def stack_of(node: Any) -> tuple[int, ...]:
    return node.lengths.shape[:-1] if is_cache(node) else ()


def spots_of(caches: object) -> list[Spot]:
    nodes = tree_of(caches).nodes
    return [Spot(name, node, index) for name, node in nodes.items() for index in np.ndindex(stack_of(node))]


def paired(saved: list[str], like: object) -> list[Spot]:
    """The spot of `like` for each saved name: that of the same name, or of the same place in an order beyond doubt."""
    spots = spots_of(like)
    wanted = [spot.name for spot in spots]
    if len(saved) != len(wanted):
        raise KVCacheError(f"the file has {len(saved)} layers, and like has {len(wanted)}", "layers")
    if saved == wanted:
        return spots
    if sorted(saved) == sorted(wanted) and len(set(saved)) == len(saved):
        return [spots[wanted.index(name)] for name in saved]
    # JAX sorts a dict's keys, which loses the order that its author meant. Fields and items keep theirs.
    paths = (path for path, _ in jax.tree.leaves_with_path(like, is_leaf=is_cache))
    has_dict = any(isinstance(key, jax.tree_util.DictKey) for path in paths for key in path)
    saved_order = numbered_order(saved)
    wanted_order = numbered_order(wanted) or (None if has_dict else list(range(len(wanted))))
    if saved_order and wanted_order and (_is_list(saved) or _is_list(wanted)):
        return [spots[place] for _, place in sorted(zip(saved_order, wanted_order))]
    found, expected = next(pair for pair in zip(saved, wanted) if pair[0] != pair[1])
    raise KVCacheError(
        f"the file has layer {found!r:.80} where like has {expected!r}; arrange like as the saved caches were", "tree"
    )


def numbered_order(names: list[str]) -> list[int] | None:
    """The indices that sort names such as `layer_2` and `layer_10`; None if they differ in more than their numbers."""
    numbers = list(map(_numbers, names))
    patterns = {re.sub(r"[0-9]+(\.[0-9]+)*", "0", name) for name in names}
    if len(patterns) > 1 or len(set(numbers)) < len(names):
        return None
    return sorted(range(len(names)), key=numbers.__getitem__)


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]{1,18}", name)))


def _is_list(names: list[str]) -> bool:
    """Whether the names are the places in a list, nested or not, that has no gaps."""
    places = {numbers[: i + 1] for numbers in map(_numbers, names) for i in range(len(numbers))}
    has_no_gaps = all(not last or (*outer, last - 1) in places for *outer, last in places)
    return has_no_gaps and all(re.fullmatch("[0-9.]+", name) for name in names)
