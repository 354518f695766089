"""Other ways to attend with one query a row to a bfloat16 cache. Each gets the layout that it likes best."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Call = functools.partial[Any]
_PAGE_SIZE = 128


@jax.jit
def _two_einsums(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = jnp.einsum("bhgd,bhtd->bhgt", grouped, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    if lengths is not None:
        scores = jnp.where(jnp.arange(k.shape[2]) < lengths[:, None, None, None], scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgt,bhtd->bhgd", weights, v, preferred_element_type=jnp.float32).reshape(q.shape)


def _torch_sdpa(q: Array, k: Array, v: Array, lengths: Array | None) -> Call:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    tensors = [torch.from_numpy(np.array(x).view(np.int16)).view(torch.bfloat16).to(device) for x in (folded, k, v)]
    mask = None
    if lengths is not None:
        mask = torch.from_numpy(np.arange(k.shape[2]) < np.array(lengths)[:, None, None, None]).to(device)
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, *tensors, attn_mask=mask)


def dot_product_attention(implementation: str, q: Array, k: Array, v: Array, lengths: Array | None) -> Call:
    function = jax.jit(functools.partial(jax.nn.dot_product_attention, implementation=implementation))
    return functools.partial(function, q, k.swapaxes(1, 2), v.swapaxes(1, 2), key_value_seq_lengths=lengths)


def folded_cudnn(q: Array, k: Array, v: Array, lengths: Array | None) -> Call:
    """The query heads of a KV head pose as tokens, so that the cache is surely read once."""

    @jax.jit
    def function(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
        folded = q.reshape(len(q), k.shape[2], -1, q.shape[-1]).swapaxes(1, 2)
        out = jax.nn.dot_product_attention(folded, k, v, key_value_seq_lengths=lengths, implementation="cudnn")
        return out.swapaxes(1, 2)

    return functools.partial(function, q, k.swapaxes(1, 2), v.swapaxes(1, 2), lengths)


def ragged_paged_attention(q: Array, k: Array, v: Array, lengths: Array | None) -> Call:
    """JAX's TPU kernel, with its own tuned block sizes. In its pages, each head's key is followed by its value."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    batch, heads, tokens, dim = k.shape
    pages = jnp.stack([k, v], 2).transpose(0, 3, 1, 2, 4).reshape(-1, _PAGE_SIZE, 2 * heads, dim)
    lengths = jnp.full(batch, tokens, jnp.int32) if lengths is None else lengths
    table, starts = jnp.arange(len(pages), dtype=jnp.int32).reshape(batch, -1), jnp.arange(batch + 1, dtype=jnp.int32)
    arguments = (q[:, 0], pages, lengths, table, starts, jnp.int32([batch]))
    return functools.partial(ragged_paged_attention, *arguments, sm_scale=dim**-0.5, vmem_limit_bytes=2**25)


def decode_peers() -> Iterator[tuple[str, Callable[..., Call]]]:
    """Names, and functions from q, head-major k and v, and ragged lengths or None, to a call to time."""
    yield "two einsums", lambda *arrays: functools.partial(_two_einsums, *arrays)
    yield "dot_product_attention", functools.partial(dot_product_attention, "xla")
    if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
        yield "PyTorch SDPA", _torch_sdpa
    if jax.default_backend() == "gpu":
        yield "cuDNN", functools.partial(dot_product_attention, "cudnn")
        yield "cuDNN, folded", folded_cudnn
    if jax.default_backend() == "tpu":
        yield "ragged paged attention", ragged_paged_attention


def to_numpy(out: Any) -> np.ndarray:
    return np.float32(out) if isinstance(out, Array) else out.float().cpu().numpy()
