"""jkv: the KV cache for JAX."""

from jkv.calibration import Calibration, calibrate, roundtrip
from jkv.encodings import Affine, Dense, Fp8, RotatedInt, TurboQuantPolar
from jkv.errors import KVCacheError
from jkv.format import Format
from jkv.operations.attend import attend
from jkv.operations.create import init
from jkv.operations.faults import check
from jkv.operations.read import read
from jkv.operations.rewind import reset, trim
from jkv.operations.rows import insert, take
from jkv.operations.update import update
from jkv.placement import Placement
from jkv.retention import Chunked, Full, Window
from jkv.spec import PRESETS, CacheSpec, Exact
from jkv.state.cache import KVCache
from jkv.operations.convert import convert, maybe_quantize
from jkv.paging.pool import PagePool
from jkv.paging.tables import copy_pages, init_paged, set_pages
from jkv.planning import MemoryPlan, kv_bytes_for, plan
