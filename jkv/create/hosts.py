"""The hosts of a job run one program, so they must share one verdict on the kernels."""

import contextlib
import time
from collections.abc import Callable

import jax
from jax._src.distributed import global_state

from jkv.errors import KVCacheError

_GRACE, _PATIENCE = 5, 900  # seconds for a host to begin, if it need not take part, and to end
_PASSED = "passed"


def shared_failure(topic: str, check: Callable[[], str | None], hosts: tuple[int, ...] | None) -> str | None:
    """Why `check` failed on any of the hosts, which all call this. None stands for those that call in time."""
    store, me, deadline = global_state.client, jax.process_index(), time.monotonic() + _GRACE
    if store is None:
        return check()
    folder = f"jkv/{topic}/{hosts}"
    store.key_value_set(f"{folder}/began/{me}", str(me), allow_overwrite=True)
    store.key_value_set(f"{folder}/ended/{me}", (own := check()) or _PASSED, allow_overwrite=True)
    while hosts is None:
        began = tuple(int(host) for _, host in store.key_value_dir_get(f"{folder}/began"))
        hosts = began if len(began) == jax.process_count() or time.monotonic() > deadline else None
        time.sleep(0.02)

    def failure_on(host: int) -> str | None:
        try:
            said = store.blocking_key_value_get(f"{folder}/ended/{host}", 1000 * _PATIENCE)
        except jax.errors.JaxRuntimeError:
            said = f"there was no answer in {_PATIENCE} seconds"
        return None if said == _PASSED else f"on host {host}, {said}"

    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the first verdict stands
        store.key_value_set(f"{folder}/verdict", own or next(filter(None, map(failure_on, hosts)), _PASSED))
    verdict = store.blocking_key_value_get(f"{folder}/verdict", 1000 * _PATIENCE)
    if verdict == _PASSED and own:
        raise KVCacheError(
            f"other hosts have taken the kernels, which failed their first check on this one: {own}. "
            "Give the caches a Placement, so that the hosts wait for each other, or set JKV_BACKEND=xla on all",
            "backend",
        )
    return None if verdict == _PASSED else verdict
