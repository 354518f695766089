"""Other ways to attend with one query a row to a bfloat16 cache. Each gets the layout that it likes best."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.jit
def _two_einsums(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = jnp.einsum("bhgd,bhtd->bhgt", grouped, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    if lengths is not None:
        scores = jnp.where(jnp.arange(k.shape[2]) < lengths[:, None, None, None], scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgt,bhtd->bhgd", weights, v, preferred_element_type=jnp.float32).reshape(q.shape)


def _torch_sdpa(q: Array, k: Array, v: Array, lengths: Array | None) -> Callable[[], Any]:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    tensors = [torch.from_numpy(np.array(x).view(np.int16)).view(torch.bfloat16).to(device) for x in (folded, k, v)]
    mask = None
    if lengths is not None:
        mask = torch.from_numpy(np.arange(k.shape[2]) < np.array(lengths)[:, None, None, None]).to(device)

    def run() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(*tensors, attn_mask=mask)
        if device == "cuda":
            torch.cuda.synchronize()
        return out

    return run


def _dot_product_attention(implementation: str, q: Array, k: Array, v: Array, lengths: Array | None) -> Callable:
    function = jax.jit(functools.partial(jax.nn.dot_product_attention, implementation=implementation))
    return functools.partial(function, q, k.swapaxes(1, 2), v.swapaxes(1, 2), key_value_seq_lengths=lengths)


def decode_peers() -> Iterator[tuple[str, Callable[..., Callable[[], Any]]]]:
    """Names, and functions from q, head-major k and v, and ragged lengths or None, to a call to time."""
    yield "two einsums", lambda *arrays: functools.partial(_two_einsums, *arrays)
    yield "dot_product_attention", functools.partial(_dot_product_attention, "xla")
    if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
        yield "PyTorch SDPA", _torch_sdpa
    if jax.default_backend() == "gpu":
        yield "cuDNN", functools.partial(_dot_product_attention, "cudnn")


def to_numpy(out: Any) -> np.ndarray:
    return np.float32(out) if isinstance(out, Array) else out.float().cpu().numpy()
