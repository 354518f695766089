"""Lets `flax.serialization` take caches, without importing Flax.

A cache's state is a payload, so it is validated like a file and opens in later releases. A paged one adds its table.
"""

import io
from typing import Any

import numpy as np
import wrapt

from jkv.arrays import on_host
from jkv.errors import Fault, KVCacheError
from jkv.inputs import integers
from jkv.placement import batch_shards
from jkv.saving import files, host, validation
from jkv.saving.container import Reader
from jkv.saving.limits import Limits
from jkv.saving.pairing import paired
from jkv.state import blank
from jkv.state.cache import KVCache
from jkv.state.description import page_counts


def to_state(cache: KVCache) -> dict[str, np.ndarray]:
    state = {"payload": np.frombuffer(files.to_payload(cache), np.uint8)}
    return state if cache._pages is None else state | {"table": on_host(cache._pages.table)}


def from_state(like: KVCache, state: Any) -> KVCache:
    expected = ["payload"] if like._pages is None else ["payload", "table"]
    if not isinstance(state, dict) or sorted(state) != expected:
        raise KVCacheError(f"the state of this cache must hold {expected}, got {state!r:.80}", "state")
    payload = np.asarray(state["payload"]).tobytes()
    if like._pages is None:
        return files.restore(payload, like=like)[0]

    num_pages, hosts = page_counts(like)[0], []
    tables = np.asarray(integers("table", state["table"], (*like.lengths.shape, "pages per row")))
    if ((tables < -1) | (tables >= num_pages // batch_shards(like.placement))).any():
        raise Fault.BAD_PAGE.error()
    reader = Reader(io.BytesIO(payload), Limits())
    layers: Any = files.examine(reader, Limits()).layers
    for layer, slot in zip(layers, slots := paired([layer.name for layer in layers], like)):
        validation.check_like(layer, like)
        table, lengths = tables[slot.place], np.array(layer.lengths)
        if (host.oldest_with_pages(layer.name, like._layout, table, lengths, layer.oldest) != layer.oldest).any():
            raise Fault.NO_PAGE.error(f"layer {layer.name}")
        empty = blank.blank(like._layout, layer.counters, pool=(num_pages, table.shape[1]))
        hosts.append(host.HostLayer(layer, blank.with_rows_on(empty, table)))
    files.verify(reader, hosts)
    return host.upload_like(hosts, slots, like)


def register_with_flax() -> None:
    """Now if Flax is loaded, or else as soon as it is."""
    wrapt.register_post_import_hook(
        lambda module: module.register_serialization_state(KVCache, to_state, from_state, override=True),
        "flax.serialization",
    )
