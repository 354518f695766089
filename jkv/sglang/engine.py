"""Where jkv meets the engine's own classes. Its source stays as it is; `attach` wraps the functions below."""

import collections
import contextlib
import functools
import logging
import types
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from sgl_jax.srt.entrypoints import engine
from sgl_jax.srt.layers.attention.base_attn_backend import AttentionBackend
from sgl_jax.srt.layers.logits_processor import LogitsMetadata
from sgl_jax.srt.layers.radix_attention import AttentionType, RadixAttention
from sgl_jax.srt.managers import scheduler, scheduler_output_processor_mixin
from sgl_jax.srt.managers.schedule_batch import FINISH_ABORT, Req
from sgl_jax.srt.model_executor.forward_batch_info import ForwardBatch
from sgl_jax.srt.model_executor.model_runner import ModelRunner
from sgl_jax.srt.server_args import ServerArgs

from jkv.arrays import ceil_div
from jkv.cache.counters import faults_of
from jkv.cache.faults import check
from jkv.cache.kvcache import KVCache
from jkv.errors import MAX_LENGTH, KVCacheError
from jkv.fitting.fitted import Fitted
from jkv.flax.library import nnx
from jkv.saving.container import FilePath
from jkv.sglang.pool import Design, Pool
from jkv.sglang.steps import Stamper, Step, complaint, outcomes
from jkv.sglang.versions import check_options, refuse
from jkv.spec.layer import CacheSpec
from jkv.spec.placement import Placement
from jkv.spec.reach import Reach
from jkv.spec.retention import Full, Window

_PAGE_SIZE = 128
_log = logging.getLogger(__name__)
_wrappers: list[tuple[Any, str, Callable]] = []
# The engine numbers its batches, and makes its requests, for the whole process.
_settings = types.SimpleNamespace(preset=None, fitted=None, recent=0)
_outcomes: collections.deque[tuple[int, Array]] = collections.deque(maxlen=64)


def attach(preset: str, fitted: Fitted | FilePath | None) -> None:
    _settings.preset, _settings.fitted = preset, fitted
    engine.run_scheduler_process = functools.partial(_run_scheduler, preset, fitted)
    ServerArgs.page_size = _PAGE_SIZE  # where the command line finds its default
    while _wrappers:
        owner, name, wrapper = _wrappers.pop()
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(original: Callable, wrapper: Callable) -> Callable:
    return functools.wraps(original)(lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def _wraps(owner: Any, name: str) -> Callable[[Callable], None]:
    """The function gets the engine's own as its first argument."""
    return lambda wrapper: _wrappers.append((owner, name, wrapper))


def _run_scheduler(preset: str, fitted: Fitted | FilePath | None, *arguments: Any) -> None:
    """The engine spawns a fresh process for this, which has yet to hear of jkv."""
    attach(preset, fitted)
    scheduler.run_scheduler_process(*arguments)


@_wraps(ServerArgs, "__init__")
def _with_large_pages(original: Callable, *arguments: Any, **options: Any) -> None:
    original(*arguments, **{"page_size": _PAGE_SIZE} | options)


@_wraps(ServerArgs, "check_server_args")
def _check_options(original: Callable, options: ServerArgs) -> None:
    original(options)
    check_options(options)


class Backend(AttentionBackend):
    """It passes through `jit` with each batch, so all but the step is static."""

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
        _: Any,
        pool: Pool,
        attention_sink: Any = None,
        **more: Any,
    ) -> tuple[Array, KVCache]:
        refuse(**{f"{name} in attention": value is not None for name, value in more.items()})
        q, k, v = (jax.sharding.reshard(x, jax.P(None, "tensor", None)) for x in (q, k, v))
        sinks = None if attention_sink is None else attention_sink[...]
        options = {"scale": layer.scaling, "softcap": layer.logit_cap, "sinks": sinks}
        if layer.layer_id == 0:  # one check of the table serves them all
            pool.replace_buffer(self.forward_metadata.assign(pool.caches))
        out, cache = self.forward_metadata._replace(table=None).attend(pool.caches[layer.layer_id], q, k, v, **options)
        return jax.sharding.reshard(out.reshape(len(out), -1), jax.P("data", "tensor")), cache


@_wraps(ModelRunner, "_get_attention_backend")
def _backend(_: Callable, runner: ModelRunner) -> Backend:
    check_options(runner.server_args)
    refuse(latent_attention=runner.use_mla_backend, recurrent_layers=runner.linear_recurrent_config)
    runner.server_args.disable_hybrid_swa_memory = True  # so that sliding layers share the other layers' page ids
    return Backend(runner)


def _step_of(runner: ModelRunner, batch: Any) -> Step:
    size, decodes, ends = runner.page_size, batch.forward_mode.is_decode(), np.asarray(batch.seq_lens)
    rows, cells = np.asarray(batch.req_pool_indices), runner.req_to_token_pool.req_to_token
    pages = cells[rows, : runner.model_config.context_len : size] // size
    # The rows of a warm-up batch have page 0, which no request gets.
    is_live = (np.arange(len(rows)) < batch.real_bs) & (pages[:, 0] > 0)
    counts = is_live * (1 if decodes else np.asarray(batch.extend_seq_lens))
    return jax.device_put(
        runner.jkv_stamper.step(rows, pages, ends, counts, decodes=decodes), NamedSharding(runner.mesh, jax.P())
    )


def _specs(runner: ModelRunner) -> list[CacheSpec]:
    """Each layer's, unquantized."""
    layers = [module for _, module in nnx.iter_graph(runner.model) if isinstance(module, RadixAttention)]
    layers.sort(key=lambda layer: layer.layer_id)
    refuse(
        layers_without_a_cache_of_their_own=[x.layer_id for x in layers] != [*range(runner.num_effective_layers)],
        encoder_attention=any(x.attn_type != AttentionType.DECODER for x in layers),
        attention_temperature=any(x.xai_temperature_len > 0 for x in layers),
    )
    context = ceil_div(runner.model_config.context_len, runner.page_size) * runner.page_size
    return [
        CacheSpec(
            num_kv_heads=layer.kv_head_num,
            head_dim=layer.head_dim,
            value_dim=layer.v_head_dim,
            retention=Window(size) if 0 < (size := layer.sliding_window_size or 0) < context else Full(context),
        ).with_preset("dense", runner.kv_cache_dtype)
        for layer in layers
    ]


@_wraps(ModelRunner, "profile_max_num_token")
def _most_tokens(_: Callable, runner: ModelRunner, total_device_memory: int) -> int:
    budget, specs, config = runner._profile_available_bytes(total_device_memory), _specs(runner), runner.model_config
    placement = Placement(runner.mesh, heads="tensor")
    design = dense = Design(specs, [None] * len(specs), runner.page_size, config.context_len, placement)
    if (fitted := _settings.fitted) is None:
        design = dense.with_preset(_settings.preset)
    else:
        design = dense.with_fitted(fitted if isinstance(fitted, Fitted) else Fitted.load(fitted))
    rows = runner.server_args.max_running_requests or design.most_rows(budget)
    runner.jkv_design, runner.jkv_rows = design, rows
    _settings.recent = max(Reach(spec).exact.recent for spec in design.specs)
    tokens, unquantized = design.most_tokens(rows, budget), dense.most_tokens(rows, budget)
    level = logging.WARNING if tokens < unquantized else logging.INFO
    _log.log(level, "jkv: room for %d tokens, or %d unquantized, in pages of %d", tokens, unquantized, runner.page_size)
    return tokens


@_wraps(ModelRunner, "_resolve_max_num_reqs")
def _rows(_: Callable, runner: ModelRunner, asked: int | None) -> int:
    return runner.jkv_rows


@_wraps(ModelRunner, "_maybe_wrap_hybrid_kv_pool")
def _pool(_: Callable, runner: ModelRunner, kind: type, **shape: Any) -> Pool:
    rows, tokens = runner.jkv_rows, runner.max_total_num_tokens
    runner.jkv_stamper = Stamper(rows, tokens // runner.page_size + 1, runner.page_size)
    return Pool(runner.jkv_design.caches(rows, tokens), tokens)


@_wraps(ModelRunner, "forward")
def _forward(original: Callable, runner: ModelRunner, batch: ForwardBatch, logits_metadata: LogitsMetadata) -> Any:
    result, caches = original(runner, batch, logits_metadata), runner.token_to_kv_pool.caches
    rows = batch.attn_backend.forward_metadata.rows
    found = outcomes([faults_of(cache) for cache in caches], rows, result[0].next_token_logits)
    found.copy_to_host_async()
    _outcomes.append((batch.bid, found))
    # For the warning of noise. It waits for the device, so it comes ever more seldom.
    if runner.forward_pass_id.bit_count() == 1:
        with contextlib.suppress(KVCacheError):
            check(caches)
    return result


@_wraps(Req, "check_finished")
def _check_finished(original: Callable, request: Req, *count: int) -> None:
    """The engine passes the message on to the client, in the place of the answer, only with this status."""
    found = dict(_outcomes.copy()).get(request.latest_bid)
    if found is not None and not request.finished() and (outcome := int(np.asarray(found)[request.req_pool_idx])):
        request.to_finish = FINISH_ABORT(complaint(outcome), HTTPStatus.BAD_REQUEST, KVCacheError.__name__)
        _log.error("request %s failed: %s", request.rid, complaint(outcome))
    original(request, *count)


@_wraps(scheduler_output_processor_mixin, "release_kv_cache")
def _release(original: Callable, request: Req, tree: Any, is_insert: bool = True, **options: Any) -> None:
    """A failed request's pages are no prefix for another."""
    has_failed = getattr(request.finished_reason, "err_type", None) == KVCacheError.__name__
    original(request, tree, is_insert and not has_failed, **options)


@_wraps(Req, "adjust_max_prefix_ids")
def _reusable_prefix(original: Callable, request: Req) -> list[int]:
    """Exact recent tokens belong to a row and not to a page, so a hit leaves them to be computed again."""
    return original(request)[: max(len(request.fill_ids) - _settings.recent, 0)]
