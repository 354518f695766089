"""Runs sglang-jax on loopback in a process of its own, for the tests and the benchmark."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests import tiny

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
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "gemma2": {
        "architectures": ["Gemma2ForCausalLM"],
        "sliding_window": 48,
        "query_pre_attn_scalar": 128,
        "attn_logit_softcapping": None,  # the native back end ignores it
    },
}


def tiny_model(folder, family="llama", key_offset=0.0):
    """At head dim 128, below which the native back end fails."""
    norms = ("input", "post_attention", *(("pre_feedforward", "post_feedforward") if family == "gemma2" else ()))
    tensors = tiny.weights(queries=512, keys=256, norms=norms)
    tensors = {name: x / 4 if "q_proj" in name or "embed" in name else x for name, x in tensors.items()}
    tensors = {name: x[:256] if len(x) == 258 else x for name, x in tensors.items()}  # to split over 4 devices
    shape = {
        "vocab_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": False,
    }
    if key_offset:
        for i in range(2):
            for name, size in zip("qkvo", (512, 256, 256, 32)):
                tensors[f"model.layers.{i}.self_attn.{name}_proj.bias"] = np.zeros(size, np.float32)
            tensors[f"model.layers.{i}.self_attn.k_proj.bias"][63::64] = key_offset
        shape |= {"attention_bias": True, "rope_theta": 1e12}
    return str(tiny.write(folder, tensors=tensors, model_type=family, **shape, **FAMILIES[family]))


def prompts():
    """Three waves of three, which share prefixes within a wave and between waves."""
    rng = np.random.default_rng(0)
    stem = rng.integers(256, size=260).tolist()
    shared = [(0, 260, 260), (130, 256, 0), (260, 40, 128)]
    return [[stem[:n] + rng.integers(256, size=rng.integers(1, 60)).tolist() for n in wave] for wave in shared]


def serve(model, install, waves, new_tokens=24, python=sys.executable, environment=(), **options):
    """`install` has the arguments of `jkv.sglang.install`, or is None for the native back end."""
    if install is None:
        # With larger pages the native back end misreads all but a batch's first request, and with two pools it fails.
        options |= {"page_size": 1, "disable_hybrid_swa_memory": True}
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job")).write_bytes(pickle.dumps((model, install, waves, new_tokens, OPTIONS | options)))
        devices = f"--xla_force_host_platform_device_count={options.get('tp_size', 1)}"
        done = subprocess.run(
            [python, "-m", "tests.sglang.serve", job],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": devices} | dict(environment),
            capture_output=True,
            text=True,
            timeout=3000,
        )
        if not (result := job.with_name("result")).exists():
            raise RuntimeError(done.stderr[-6000:])
        return pickle.loads(result.read_bytes()) | {"log": done.stderr}


def _main(job):
    import jax
    import psutil
    from sgl_jax.srt.entrypoints.engine import Engine
    from sgl_jax.srt.model_executor.model_runner import ModelRunner

    import jkv

    model, install, waves, new_tokens, options = pickle.loads(job.read_bytes())
    if install is not None:
        jkv.sglang.install(**install)
    forward, found = ModelRunner.forward, {"tokens": [], "cached": [], "errors": [], "logits": []}

    def recorded(runner, *arguments, **keywords):
        result = forward(runner, *arguments, **keywords)
        found["logits"][-1].append(np.asarray(result[0].next_token_logits, np.float32)[0])
        if install is not None and "calibrations" not in found:
            found["calibrations"] = jax.tree.map(np.asarray, runner.jkv_design.calibrations)
        return result

    engine = Engine(model_path=model, **options)
    ModelRunner.forward = recorded
    for wave in waves:
        found["logits"].append([])  # of the first line in each step
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        try:
            answers = engine.generate(input_ids=wave, sampling_params=sampling)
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
    _main(Path(sys.argv[1]))
