"""Runs sglang-jax on loopback in a process of its own, for the tests and the benchmark."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests import tiny
from tests.support import ROOT, free_address

OPTIONS = {
    "device": "cpu",
    "host": "127.0.0.1",
    "attention_backend": "native",
    "grammar_backend": "none",
    "enable_single_process": True,
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "context_length": 512,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "chunked_prefill_size": 128,
    "max_prefill_tokens": 128,
    "precompile_token_paddings": [128],
    "precompile_bs_paddings": [4],
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}  # the native back end fails below 128
MIMO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 256, "v_head_dim": 128}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 128,
}
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "gemma2": {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "sliding_window": 48,
        "query_pre_attn_scalar": 128,
        "attn_logit_softcapping": None,  # the native back end ignores it
    },
    # Five sliding layers with sinks to one full layer, and values that are shorter than the keys.
    "mimo": {
        "architectures": ["MiMoV2FlashForCausalLM"],
        "num_hidden_layers": 6,
        "hybrid_layer_pattern": [1, 1, 1, 1, 1, 0],
        "sliding_window": 48,
        "sliding_window_size": 48,
        "add_swa_attention_sink_bias": True,
        "layernorm_epsilon": 1e-5,
        **{f"{prefix}{name}": x for prefix in ("", "swa_") for name, x in MIMO_HEADS.items()},
    },
    # A recurrent layer, and then a latent one.
    "ling": {
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "model_type": "bailing_hybrid",
        "layer_group_size": 2,
        "first_k_dense_replace": 2,
        "use_qk_norm": False,
        "pad_token_id": 0,
        "eos_token_id": 0,
        "group_norm_size": 4,
        **LATENT,
    },
    "deepseek": {"architectures": ["DeepseekV3ForCausalLM"], **LATENT},
}
LATENT_WEIGHTS = {"kv_a_proj_with_mqa.weight": (96, 32), "kv_a_layernorm.weight": (64,), "kv_b_proj.weight": (896, 64)}
RECURRENT_WEIGHTS = {"query_key_value.weight": (1536, 32), "g_proj.weight": (512, 32), "g_norm.weight": (512,)}
# Where a family's attention has other weights than Llama's.
ATTENTION = {
    "mimo": {"k_proj.weight": (512, 32), "o_proj.weight": (32, 256), "attention_sink_bias": (2,)},
    "deepseek": LATENT_WEIGHTS,
    "ling": LATENT_WEIGHTS | RECURRENT_WEIGHTS | {"dense.weight": (32, 512)},
}


def tiny_model(folder, family="llama", key_offset=0.0):
    config, rng = HEADS | {"vocab_size": 256, "tie_word_embeddings": False} | FAMILIES[family], np.random.default_rng(1)
    norms = ("input", "post_attention", *(("pre_feedforward", "post_feedforward") if family == "gemma2" else ()))
    tensors = tiny.weights(queries=512, keys=256, norms=norms, layers=(layers := config.get("num_hidden_layers", 2)))
    tensors = {name: x / 4 if "q_proj" in name or "embed" in name else x for name, x in tensors.items()}
    tensors = {name: x[:256] if len(x) == 258 else x for name, x in tensors.items()}  # to split over 4 devices
    for attention in (f"model.layers.{i}.self_attn." for i in range(layers)):
        for name, shape in ATTENTION.get(family, {}).items():
            tensors[attention + name] = np.float32(rng.normal(len(shape) == 1, 0.25, shape))
        for name, size in zip("qkvo", (512, 256, 256, 32)) if key_offset else ():
            tensors[f"{attention}{name}_proj.bias"] = np.zeros(size, np.float32)
            tensors[f"{attention}{name}_proj.bias"][63::64] = {"q": 30, "k": key_offset}.get(name, 0)
    if family == "ling":
        renamed = (
            name.replace("self_attn", "attention").replace("embed_tokens", "word_embeddings") for name in tensors
        )
        tensors = {name: x for name, x in zip(renamed, tensors.values()) if "o_proj" not in name}
    config |= {"attention_bias": True, "rope_theta": 1e12} if key_offset else {}
    return str(tiny.write(folder, tensors=tensors, **config))


def prompts():
    """Three waves of three, which share prefixes within a wave and between waves."""
    rng = np.random.default_rng(0)
    stem = rng.integers(256, size=260).tolist()
    shared = [(0, 260, 260), (130, 256, 0), (260, 40, 128)]
    return [[stem[:n] + rng.integers(256, size=rng.integers(1, 60)).tolist() for n in wave] for wave in shared]


def serve(model, install, waves, new_tokens=24, python=sys.executable, environment=(), request=(), **options):
    """`install` has the arguments of `jkv.sglang.install`, or is None for the native back end."""
    if install is None:
        # With larger pages the native back end misreads all but a batch's first request, and with two pools it fails.
        options |= {"page_size": 1, "disable_hybrid_swa_memory": True}
        # With a latent model, its answers to requests that arrive together differ from run to run.
        waves = waves if request else [[prompt] for wave in waves for prompt in wave]
    if (hosts := options.get("nnodes", 1)) > 1:
        options["dist_init_addr"] = free_address()
    devices = f"--xla_force_host_platform_device_count={options.get('tp_size', 1) // hosts}"
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": devices, "PALLAS_INTERPRET": "1"}
    variables["SGLANG_BLOCK_NONZERO_RANK_CHILDREN"] = "0"
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as errors:
        given = model, install, waves, new_tokens, dict(request), OPTIONS | options
        (job := Path(folder, "job")).write_bytes(pickle.dumps(given))
        start = functools.partial(subprocess.Popen, cwd=ROOT, env=variables | dict(environment), stderr=errors)
        processes = [start([python, "-m", "tests.sglang.serve", job, str(rank)]) for rank in range(hosts)]
        try:
            processes[0].wait(3000)
        finally:
            for process in processes:
                process.kill()
        if not (result := job.with_name("result")).exists():
            raise RuntimeError(log.read_text()[-6000:])
        return pickle.loads(result.read_bytes()) | {"log": log.read_text()}


def _main(job, rank):
    import jax
    import psutil
    from sgl_jax.srt.entrypoints.engine import Engine
    from sgl_jax.srt.model_executor.model_runner import ModelRunner

    import jkv

    model, install, waves, new_tokens, request, options = pickle.loads(job.read_bytes())
    if address := options.get("dist_init_addr"):
        only_here = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, options["nnodes"], rank, **only_here)
    if install is not None:
        jkv.sglang.install(**install)
    forward, found = ModelRunner.forward, {"tokens": [], "cached": [], "errors": [], "logits": [], "times": []}

    def recorded(runner, *arguments, **keywords):
        result = forward(runner, *arguments, **keywords)
        found["logits"][-1].append(np.asarray(result[0].next_token_logits, np.float32)[0])
        found["times"].append(time.perf_counter())
        return result

    engine = Engine(model_path=model, node_rank=rank, **options)
    if rank:
        signal.pause()
    ModelRunner.forward, found["information"] = forward if address else recorded, engine.scheduler_info.get("jkv")
    for wave in waves:
        found["logits"].append([])  # of the first line in each step
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        try:
            answers = engine.generate(input_ids=wave, sampling_params=sampling, **request)
        except ValueError as error:
            found["errors"].append(str(error))
            continue
        found["tokens"] += [answer["output_ids"] for answer in answers]
        found["cached"] += [answer["meta_info"]["cached_tokens"] for answer in answers]
    job.with_name("result").write_bytes(pickle.dumps(found))
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)  # the engine's threads never end


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
