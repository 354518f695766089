"""How `jkv.fit` sees a model's calls: the caches that it hands out carry a probe, which takes the calls over."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jkv.errors import KVCacheError
from jkv.state.cache import KVCache, is_cache, with_probe

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def probed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A probe's method of the same name gets the function, the bare cache, and the other arguments by name."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        cache = arguments[0] if arguments else keywords.get("cache")
        if not is_cache(cache) or cache._probe is None:
            return function(*arguments, **keywords)
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        del call.arguments["cache"]
        return getattr(cache._probe, function.__name__)(function, with_probe(cache, None), call.arguments)

    return run


def mirrored(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function of a pytree that keeps its rows. The caches within the probes get the same call."""

    @functools.wraps(function)
    def run(caches: Any, *arguments: Any, **keywords: Any) -> Any:
        def call(choose: Callable[[KVCache], KVCache]) -> Any:
            return function(_each(choose, caches), *arguments, **keywords)

        if not (probes := _probes(caches)):
            return function(caches, *arguments, **keywords)
        result = call(lambda cache: with_probe(cache, None))
        # A latent has one shadow, and stands in with that for the second.
        count = max(len(probe.shadows) for probe in probes)
        shadows = [call(lambda cache, i=i: cache._probe.shadows[: i + 1][-1]) for i in range(count)]  # type: ignore[misc]
        return _each(lambda old, new, *own: with_probe(new, old._probe.with_shadows(own)), caches, result, *shadows)

    return run  # type: ignore[return-value]


def refuse_probes(caches: object, name: str) -> None:
    if _probes(caches):
        raise KVCacheError(f"fit cannot follow {name}; give it a forward that attends to plain rows", "forward")


def _probes(caches: object) -> list[Any]:
    return [x._probe for x in jax.tree.leaves(caches, is_leaf=is_cache) if is_cache(x) and x._probe is not None]


def _each(change: Callable[..., KVCache], *trees: Any) -> Any:
    """Plain arrays come from the last of the trees."""
    return jax.tree.map(lambda *xs: change(*xs) if is_cache(xs[0]) else xs[-1], *trees, is_leaf=is_cache)
