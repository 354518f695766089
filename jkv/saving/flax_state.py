"""Lets `flax.serialization` take caches, without importing Flax.

A cache's state is a payload, so it is validated like a file and opens in later releases. A paged one adds its table.
"""

import io
import operator
from typing import Any

import numpy as np
import wrapt

from jkv.cache.host import blank, oldest_with_pages, usable_table
from jkv.cache.kvcache import KVCache, layout_of, table_of
from jkv.cache.leaves import page_counts
from jkv.errors import Fault, KVCacheError
from jkv.inputs import integers
from jkv.saving import files, host, validation
from jkv.saving.container import Limits, Reader
from jkv.saving.pairing import paired
from jkv.spec.placement import batch_shards


def to_state(cache: KVCache) -> dict[str, np.ndarray]:
    state = {"payload": np.frombuffer(files.to_payload(cache), np.uint8)}
    return state if table_of(cache) is None else state | {"table": usable_table(cache)}


def from_state(like: KVCache, state: Any) -> KVCache:
    expected = ["payload"] if table_of(like) is None else ["payload", "table"]
    if not isinstance(state, dict) or sorted(state) != expected:
        raise KVCacheError(f"the state of this cache must hold {expected}, got {state!r:.80}", "state")
    payload = np.asarray(state["payload"]).tobytes()
    if table_of(like) is None:
        return files.restore(payload, like=like)[0]

    num_pages, hosts = page_counts(like)[0], []
    tables = np.asarray(integers("table", state["table"], (*like.lengths.shape, "pages per row")))
    if ((tables < -1) | (tables >= num_pages // batch_shards(like.placement))).any():
        raise Fault.BAD_PAGE.error()
    reader = Reader(io.BytesIO(payload), Limits())
    layers: Any = files.examine(reader, Limits()).layers
    for layer, spot in zip(layers, spots := paired([layer.name for layer in layers], like)):
        validation.check_like(layer, like)
        table, lengths = tables[spot.place], np.array(layer.lengths)
        if (oldest_with_pages(layer.name, layout_of(like), table, lengths, layer.oldest) != layer.oldest).any():
            raise Fault.NO_PAGE.error(f"layer {layer.name}")
        hosts.append(host.HostLayer(layer, blank(layout_of(like), layer.counters, pool=(table, num_pages))))
    files.verify(reader, hosts)
    return host.upload_like(hosts, spots, like)


def register_with_flax() -> None:
    """Now if Flax is loaded, or else as soon as it is."""
    hook = operator.methodcaller("register_serialization_state", KVCache, to_state, from_state, override=True)
    wrapt.register_post_import_hook(hook, "flax.serialization")
