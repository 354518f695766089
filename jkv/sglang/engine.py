"""Where jkv meets the engine's own classes. Its source stays as it is; `attach` wraps the functions below."""

import collections
import contextlib
import functools
import logging
import types
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sgl_jax.srt.entrypoints import engine
from sgl_jax.srt.layers.attention.base_attn_backend import AttentionBackend
from sgl_jax.srt.layers.attention.hybrid_linear_attn_backend import attn_backend_wrapper
from sgl_jax.srt.layers.radix_attention import AttentionType, RadixAttention
from sgl_jax.srt.managers import scheduler
from sgl_jax.srt.managers.schedule_batch import FINISH_ABORT, Req
from sgl_jax.srt.mem_cache import memory_pool
from sgl_jax.srt.mem_cache.radix_cache import RadixCache
from sgl_jax.srt.mem_cache.swa_radix_cache import SWARadixCache
from sgl_jax.srt.model_executor.model_runner import ModelRunner
from sgl_jax.srt.server_args import ServerArgs

from jkv.arrays import ceil_div
from jkv.cache.counters import faults_of
from jkv.cache.faults import check
from jkv.cache.kvcache import KVCache
from jkv.errors import MAX_LENGTH, KVCacheError
from jkv.fitting.fitted import Fitted
from jkv.flax.library import nnx
from jkv.paging.tables import shard_pages
from jkv.saving.container import FilePath
from jkv.sglang.pool import Design
from jkv.sglang.steps import Rows, Stamper, Step, complaint, outcomes
from jkv.sglang.versions import check_options, refuse
from jkv.spec.layer import CacheSpec, value_dim_of
from jkv.spec.placement import Placement
from jkv.spec.reach import Reach
from jkv.spec.retention import Full, Window


class _Launched(NamedTuple):
    """A step, which the engine's other thread may have yet to run."""

    number: int
    lines: dict[int, int]  # by the number of their request
    rows: Array
    outcomes: Future


_PAGE_SIZE = 128
_log = logging.getLogger(__name__)
_wrappers: list[tuple[Any, str, Callable]] = []
# The engine numbers its batches, and makes its requests, for the whole process.
_state = types.SimpleNamespace(preset=None, fitted=None, runner=None, steps=collections.deque(maxlen=64))


def attach(preset: str, fitted: Fitted | FilePath | None) -> None:
    _state.preset, _state.fitted = preset, fitted
    engine.run_scheduler_process = functools.partial(_run_scheduler, preset, fitted)
    ServerArgs.page_size = _PAGE_SIZE  # where the command line finds its default
    while _wrappers:
        owner, name, wrapper = _wrappers.pop()
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(original: Callable, wrapper: Callable) -> Callable:
    return functools.wraps(original, updated=())(lambda *given, **named: wrapper(original, *given, **named))


def _wraps(owner: Any, name: str) -> Callable[[Callable], Callable]:
    """The function gets the engine's own as its first argument."""
    return lambda wrapper: _wrappers.append((owner, name, wrapper)) or wrapper  # type: ignore[func-returns-value]


# Starting


def _run_scheduler(preset: str, fitted: Any, options: ServerArgs, ports: Any, rank: Any, pipe: Any) -> None:
    """The engine spawns a fresh process for this, which has yet to hear of jkv."""
    attach(preset, fitted)
    describing = types.SimpleNamespace(send=lambda facts: pipe.send(facts | _information()))
    scheduler.run_scheduler_process(options, ports, rank, describing)


@_wraps(engine, "run_scheduler_loop_thread_after_create")
def _start_scheduler(original: Callable, *arguments: Any) -> dict[str, Any] | None:
    return (facts := original(*arguments)) and facts | _information()


def _information() -> dict[str, Any]:
    """For `/get_server_info`."""
    facts = _state.runner.jkv.facts
    return {"kv_cache_dtype": f"jkv {facts['cache']}", "jkv": facts}


@_wraps(ServerArgs, "__init__")
def _with_large_pages(original: Callable, *arguments: Any, **options: Any) -> None:
    original(*arguments, **{"page_size": _PAGE_SIZE} | options)


@_wraps(ServerArgs, "check_server_args")
def _check_options(original: Callable, options: ServerArgs) -> None:
    original(options)
    check_options(options)


@_wraps(ModelRunner, "_get_attention_backend")
def _backend(_: Callable, runner: ModelRunner) -> AttentionBackend:
    check_options(runner.server_args)
    if runner.use_mla_backend:  # the model then hands over its latent, and not what that expands to
        runner.server_args.attention_backend = "fa"
    _state.runner, runner.jkv = runner, types.SimpleNamespace()
    return attn_backend_wrapper(runner, Backend(runner))


# Memory


@jax.tree_util.register_pytree_node_class
class Pool(memory_pool.SWAKVPool):
    """With the names that the engine asks a pool for. Its allocator for sliding layers insists on this base class."""

    kv_sharding = full_kv_pool = swa_kv_pool = None

    def __init__(self, caches: list[KVCache], layers: tuple[int, ...], size: int) -> None:
        self.caches, self.layers, self.size = caches, layers, size

    @property
    def mem_usage(self) -> float:
        return sum(cache.nbytes for cache in self.caches) / 2**30

    def replace_buffer(self, caches: Sequence[KVCache]) -> None:
        self.caches = list(caches)

    def tree_flatten(self) -> tuple:
        return self.caches, (self.layers, self.size)

    @classmethod
    def tree_unflatten(cls, static: tuple, caches: Sequence[KVCache]) -> "Pool":
        return cls(list(caches), *static)


def _specs(runner: ModelRunner) -> dict[int, CacheSpec]:
    """Each attending layer's, unquantized."""
    found = [(path[-1], x) for path, x in nnx.iter_graph(runner.model) if isinstance(x, RadixAttention)]
    layers = sorted(
        (x for name, x in found if name != "attn_mha"), key=lambda x: x.layer_id
    )  # a latent's expanded twin
    latents = {x.layer_id for name, x in found if name == "attn_mqa"}
    recurrent = runner.linear_recurrent_config
    expected = recurrent.full_attention_layer_ids if recurrent else range(runner.num_effective_layers)
    refuse(
        layers_without_a_cache_of_their_own=[x.layer_id for x in layers] != [*expected],
        encoder_attention=any(x.attn_type != AttentionType.DECODER for x in layers),
        attention_temperature=any(x.xai_temperature_len > 0 for x in layers),
    )
    full = Full(ceil_div(runner.model_config.context_len, runner.page_size) * runner.page_size)
    return {
        layer.layer_id: CacheSpec(
            num_kv_heads=layer.kv_head_num,
            head_dim=layer.head_dim,
            value_dim=layer.v_head_dim,
            latent=layer.layer_id in latents,
            retention=Window(size) if (size := layer.sliding_window_size or 0) > 0 else full,
        ).with_preset("dense", runner.kv_cache_dtype)
        for layer in layers
    }


@_wraps(ModelRunner, "profile_max_num_token")
def _most_tokens(original: Callable, runner: ModelRunner, total_device_memory: int) -> int:
    own, options, specs = runner.jkv, runner.server_args, _specs(runner)
    budget, placement = runner._profile_available_bytes(total_device_memory), Placement(runner.mesh, "data", "tensor")
    sizes, share = (runner.page_size, runner.model_config.context_len), options.swa_full_tokens_ratio
    design = Design([*specs.values()], [None] * len(specs), *sizes, placement, share if runner.is_hybrid else 1)
    if (fitted := _state.fitted) is None:
        own.design = design.with_preset(_state.preset)
    else:
        own.design = design.with_fitted(fitted if isinstance(fitted, Fitted) else Fitted.load(fitted))
    own.layers, own.recent = tuple(specs), max(Reach(spec).exact.recent for spec in own.design.specs)
    own.rows = ceil_div(options.max_running_requests or 0, runner.dp_size) or own.design.most_rows(budget)
    own.room = own.design.most_tokens(own.rows, budget) * runner.dp_size
    own.engine_room = budget // runner._compute_cell_size() * runner.dp_size
    return own.room // runner.dp_size


@_wraps(ModelRunner, "set_num_token_hybrid")
def _share_tokens(original: Callable, runner: ModelRunner) -> None:
    """The engine shares its tokens out among full and sliding layers as if all had its own format."""
    own, asked, runner.max_total_num_tokens = runner.jkv, runner.max_total_num_tokens, runner.jkv.engine_room
    original(runner)
    own.engine_room, runner.max_total_num_tokens = runner.max_total_num_tokens, asked
    original(runner)
    refuse(sliding_layers_that_the_engine_cannot_find=not runner.is_hybrid)
    if runner.max_total_num_tokens > own.room:
        step = runner.page_size * runner.dp_size
        runner.max_total_num_tokens = runner.full_max_total_num_tokens = own.room
        runner.swa_max_total_num_tokens = int(own.room * own.design.window_share) // step * step


@_wraps(ModelRunner, "_resolve_max_num_reqs")
def _most_requests(original: Callable, runner: ModelRunner, asked: int | None) -> int:
    return original(runner, asked or runner.jkv.rows * runner.dp_size)


@_wraps(ModelRunner, "_init_pools")
def _init_pools(original: Callable, runner: ModelRunner, *sizes: int) -> None:
    with mock.patch.object(memory_pool, "SWAKVPool", functools.partial(_pool, None, runner)):
        original(runner, *sizes)


@_wraps(ModelRunner, "_maybe_wrap_hybrid_kv_pool")
def _pool(_: Any, runner: ModelRunner, *kind: type, size_swa: int = 0, **shape: Any) -> Pool:
    own, tokens = runner.jkv, runner.max_total_num_tokens
    caches = own.design.caches(own.rows, tokens // runner.dp_size, size_swa // runner.dp_size)
    name = _state.preset if _state.fitted is None else "fitted"
    rows, pages = own.rows * runner.dp_size, {cache.spec.retention: shard_pages(cache) for cache in caches}
    own.stampers = {each: Stamper(rows, count, runner.page_size, runner.dp_size, each) for each, count in pages.items()}
    own.row_numbers, own.facts = (
        Rows(rows, runner.dp_size),
        {"cache": name, "backend": caches[0].backend, "tokens": tokens},
    )
    own.facts |= {"room": own.room, "room_in_engine_cache": own.engine_room}
    message = "jkv: %(cache)s on %(backend)s holds %(tokens)d tokens. Its memory has room for %(room)d, or for "
    level = logging.WARNING if own.room < own.engine_room else logging.INFO
    _log.log(level, message + "%(room_in_engine_cache)d in the engine's own cache", own.facts)
    return Pool(caches, own.layers, tokens)


# Steps


class Backend(AttentionBackend):
    """It passes through `jit` with each batch, so all but the step is static."""

    swa_index_mapping = property(None, lambda *_: None)  # the engine sets it, but `_step_of` asks the allocator

    def __init__(self, runner: ModelRunner) -> None:
        self.step_of = functools.partial(_step_of, runner)
        self.forward_metadata: Any = nnx.data(None)

    def get_forward_metadata(self, batch: Any) -> Step:
        return self.step_of(batch)

    @staticmethod
    def get_max_running_reqests(context: int, page_size: int) -> int:  # the engine's spelling
        return MAX_LENGTH

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        layer: RadixAttention,
        forward_batch: Any,
        token_to_kv_pool: Pool,
        **more: Any,
    ) -> tuple[Array, KVCache]:
        pool, step, sinks = token_to_kv_pool, self.forward_metadata, more.pop("attention_sink", None)
        if layer.layer_id == pool.layers[0]:  # one check of the table serves them all
            pool.replace_buffer(step.assign(pool.caches))
        cache, by_head = pool.caches[pool.layers.index(layer.layer_id)], jax.P("data", "tensor", None)
        if cache.spec.latent:
            q = jnp.concatenate([jax.sharding.reshard(x, by_head) for x in (q, more.pop("q_rope"))], -1)
            k = jnp.concatenate([jax.sharding.reshard(x, jax.P("data")) for x in (k, more.pop("k_rope"))], -1)
        refuse(**{f"{name} in attention": value is not None for name, value in more.items()})
        # MiMo pads its values with zeros, and takes an output with or without them.
        values = None if cache.spec.latent else v[..., : value_dim_of(cache.spec)]
        options = {"scale": layer.scaling, "softcap": layer.logit_cap, "sinks": None if sinks is None else sinks[...]}
        out, cache = step._replace(table=None).attend(cache, jax.sharding.reshard(q, by_head), k, values, **options)
        return out if cache.spec.latent else out.reshape(len(out), -1), cache


def _step_of(runner: ModelRunner, batch: Any) -> Step:
    size, decodes, ends = runner.page_size, batch.forward_mode.is_decode(), np.asarray(batch.seq_lens)
    requests, table = np.asarray(batch.req_pool_indices), runner.req_to_token_pool
    cells = in_windows = table.req_to_token[requests, : runner.model_config.context_len : size]
    if runner.is_hybrid:
        maps = runner.token_to_kv_pool_allocator.full_to_swa_index_mapping
        in_windows = np.concatenate(
            list(map(np.take, maps if runner.dp_size > 1 else [maps], np.split(cells, runner.dp_size)))
        )
    # The lines of a warm-up batch have page 0, which no request gets.
    requests = np.where((ends > 0) & (cells[:, 0] >= size), requests, -1)
    counts = np.ones_like(ends) if decodes else np.asarray(batch.extend_seq_lens)
    rows, tables = runner.jkv.row_numbers.of(requests, table.free_slots), {}
    for retention, stamper in runner.jkv.stampers.items():
        pages = (in_windows if isinstance(retention, Window) else cells) // size
        tables[retention] = (step := stamper.step(rows, pages, ends, counts, decodes=decodes)).table
    step = step._replace(table=tables)
    # Every host has made the same step, which `device_put` would stop to confirm.
    by_rank = jax.NamedSharding(runner.mesh, jax.P("data"))
    step = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, by_rank, x.__getitem__), step)
    _state.steps.append(_Launched(batch.bid, {x: i for i, x in enumerate(requests.tolist())}, step.rows, Future()))
    return step


@_wraps(ModelRunner, "forward")
def _forward(original: Callable, runner: ModelRunner, batch: Any, logits_metadata: Any) -> Any:
    result, caches = original(runner, batch, logits_metadata), runner.token_to_kv_pool.caches
    step = next(each for each in reversed(_state.steps.copy()) if each.number == batch.bid)
    with jax.set_mesh(runner.mesh):
        found = outcomes([faults_of(cache) for cache in caches], step.rows, result[0].next_token_logits)
    step.outcomes.set_result(jax.copy_to_host_async(found))
    # For the warning of noise. It waits for the device, so it comes ever more seldom.
    if runner.forward_pass_id.bit_count() == 1:
        with contextlib.suppress(KVCacheError):
            check(caches)
    return result


# Requests


def _failure(request: Req) -> int:
    """The first bad outcome of its steps so far. It waits for a chunk that is still running."""
    for step in () if getattr(request, "jkv_failure", 0) else reversed(_state.steps.copy()):
        if request.req_pool_idx in step.lines and (request.is_chunked > 0 or step.number == request.latest_bid):
            request.jkv_failure = int(np.asarray(step.outcomes.result())[step.lines[request.req_pool_idx]])
            break
    return getattr(request, "jkv_failure", 0)


@_wraps(Req, "check_finished")
def _check_finished(original: Callable, request: Req, *count: int) -> None:
    """The engine passes the message on to the client, in the place of the answer, only with this status."""
    if not request.finished() and (outcome := _failure(request)):
        request.to_finish = FINISH_ABORT(complaint(outcome), HTTPStatus.BAD_REQUEST, KVCacheError.__name__)
        _log.error("request %s failed: %s", request.rid, complaint(outcome))
    original(request, *count)


@_wraps(RadixCache, "cache_finished_req")
@_wraps(SWARadixCache, "cache_finished_req")
def _cache_finished(original: Callable, tree: Any, request: Req, is_insert: bool = True) -> None:
    """A failed request's pages are no prefix for another."""
    original(tree, request, is_insert and not _failure(request))


@_wraps(RadixCache, "cache_unfinished_req")
@_wraps(SWARadixCache, "cache_unfinished_req")
def _cache_unfinished(original: Callable, tree: Any, request: Req) -> None:
    """Nor are those of its chunks, which it keeps to itself until it ends."""
    if not _failure(request):
        return original(tree, request)
    request.prefix_indices = tree.req_to_token_pool.read(request.req_pool_idx, len(request.fill_ids))


@_wraps(Req, "adjust_max_prefix_ids")
def _reusable_prefix(original: Callable, request: Req) -> list[int]:
    """Exact recent tokens belong to a row and not to a page, so a hit leaves them to be computed again."""
    return original(request)[: max(len(request.fill_ids) - _state.runner.jkv.recent, 0)]
