"""How `jkv.fit` sees a model's calls: the caches that it hands out carry a probe, which takes the calls over."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jkv.state.cache import is_cache, with_probe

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
