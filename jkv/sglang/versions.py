"""What jkv needs of the engine, and which of its options it does not cover."""

import importlib.metadata
import inspect
import pkgutil
from typing import Any

from jkv.errors import KVCacheError

_COMMIT = "cddbf6f1"
_RUNNER = "model_executor.model_runner:ModelRunner"
# A build from source has no version number to go by, so the engine is known by the functions that jkv wraps and calls.
_PARAMETERS = {
    f"{_RUNNER}._get_attention_backend": "self",
    f"{_RUNNER}._profile_available_bytes": "self total_device_memory",
    f"{_RUNNER}.profile_max_num_token": "self total_device_memory",
    f"{_RUNNER}._compute_cell_size": "self",
    f"{_RUNNER}.set_num_token_hybrid": "self",
    f"{_RUNNER}._resolve_max_num_reqs": "self max_num_reqs",
    f"{_RUNNER}._maybe_wrap_hybrid_kv_pool": "self token_to_kv_pool_class kvcache_kwargs",
    f"{_RUNNER}._init_pools": "self max_num_reqs dp_size",
    f"{_RUNNER}.forward": "self forward_batch logits_metadata",
    "layers.radix_attention:RadixAttention.__call__": "self q k v forward_batch token_to_kv_pool kwargs",
    "managers.schedule_batch:Req.adjust_max_prefix_ids": "self",
    "managers.schedule_batch:Req.check_finished": "self new_accepted_len",
    "mem_cache.radix_cache:RadixCache.cache_finished_req": "self req is_insert",
    "mem_cache.radix_cache:RadixCache.cache_unfinished_req": "self req",
    "mem_cache.swa_radix_cache:SWARadixCache.cache_finished_req": "self req is_insert",
    "mem_cache.swa_radix_cache:SWARadixCache.cache_unfinished_req": "self req chunked",
    "managers.scheduler:run_scheduler_loop_thread_after_create": "server_args port_args",
    "managers.scheduler:run_scheduler_process": "server_args port_args dp_rank pipe_writer",
    "server_args:ServerArgs.check_server_args": "self",
}
# The one value that jkv covers of each of these options.
_COVERED = {
    "speculative_algorithm": None,
    "pd_disaggregation": "",
    "disaggregation_mode": "null",
    "hicache_storage": "disable",
    "enable_unified_radix_tree": False,
    "multimodal": False,
    "is_embedding": False,
}


def check_version() -> None:
    for name, parameters in _PARAMETERS.items():
        try:
            function = pkgutil.resolve_name(f"sgl_jax.srt.{name}")
            is_known = list(inspect.signature(function).parameters) == parameters.split()
        except (ImportError, AttributeError):
            is_known = False
        if not is_known:
            version = next((x.version for x in importlib.metadata.distributions(name="sglang-jax")), "from this path")
            raise KVCacheError(
                f"jkv does not know sglang-jax {version}, whose {name} is not that of commit {_COMMIT}", "sglang"
            )


def check_options(options: Any) -> None:
    refuse(sparse_attention=options.attention_backend == "dsa_sparse")
    for name, covered in _COVERED.items():
        if (value := getattr(options, name)) and value != covered:
            raise KVCacheError(f"jkv.sglang does not cover {name}={value!r}", name)


def refuse(**features: Any) -> None:
    """Those of a model."""
    for name in filter(features.get, features):
        raise KVCacheError(f"jkv.sglang does not cover models with {name.replace('_', ' ')}", name)
