"""jkv: the KV cache for JAX."""

import lazy_loader

from jkv.cache.faults import check
from jkv.cache.kvcache import KVCache
from jkv.calibration.basis import roundtrip
from jkv.calibration.given import Calibration, calibrate
from jkv.create.empty import init
from jkv.edit.convert import convert, maybe_quantize
from jkv.edit.evict import evict, importance
from jkv.edit.rewind import reset, resume, trim
from jkv.edit.rows import insert, take
from jkv.encodings import Affine, Dense, Encoded, Encoding, Fp8, RotatedInt, TurboQuantPolar
from jkv.errors import KVCacheError
from jkv.fitting.fidelity import Fidelity, fidelity
from jkv.fitting.fit import fit
from jkv.fitting.fitted import Fitted
from jkv.paging.moving import export_pages, import_pages
from jkv.paging.pools import PagePool, PagePools
from jkv.paging.store import PageStore
from jkv.paging.tables import copy_pages, init_paged, set_pages
from jkv.planning import MemoryPlan, kv_bytes_for, plan
from jkv.saving.checkpoints import load_sharded, save_sharded
from jkv.saving.container import Limits
from jkv.saving.files import load, restore, save, to_payload
from jkv.saving.flax_state import register_with_flax
from jkv.saving.registry import register_encoding
from jkv.spec.format import Format
from jkv.spec.layer import PRESETS, CacheSpec, Exact
from jkv.spec.placement import Placement
from jkv.spec.retention import Chunked, Full, Window
from jkv.step.attend import attend, next_positions, update
from jkv.step.packed import attend_packed
from jkv.step.read import read

__all__ = [
    "PRESETS",
    "Affine",
    "CacheSpec",
    "Calibration",
    "Chunked",
    "Dense",
    "Encoded",
    "Encoding",
    "Exact",
    "Fidelity",
    "Fitted",
    "Format",
    "Fp8",
    "Full",
    "KVCache",
    "KVCacheError",
    "Limits",
    "MemoryPlan",
    "PagePool",
    "PagePools",
    "PageStore",
    "Placement",
    "RotatedInt",
    "TurboQuantPolar",
    "Window",
    "attend",
    "attend_packed",
    "calibrate",
    "check",
    "convert",
    "copy_pages",
    "evict",
    "export_pages",
    "fidelity",
    "fit",
    "import_pages",
    "importance",
    "init",
    "init_paged",
    "insert",
    "kv_bytes_for",
    "load",
    "load_sharded",
    "maybe_quantize",
    "next_positions",
    "plan",
    "read",
    "register_encoding",
    "reset",
    "restore",
    "resume",
    "roundtrip",
    "save",
    "save_sharded",
    "set_pages",
    "take",
    "to_payload",
    "trim",
    "update",
]

register_with_flax()

# These load on first use, so that `import jkv` needs neither Flax nor a tokenizer.
__getattr__, _, _ = lazy_loader.attach(__name__, ["flax", "mlx", "models", "sglang"])
