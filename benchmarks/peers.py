"""Other ways to attend to a bfloat16 cache. Each gets the layout that it likes best."""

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


def _folded(q: Any, heads: int) -> Any:
    """`[batch, kv_heads, tokens * group, dim]`."""
    return q.reshape(*q.shape[:2], heads, -1).swapaxes(1, 2).reshape(len(q), heads, -1, q.shape[-1])


def _seen(q: Array, k: Array, lengths: Array | None) -> Array | None:
    """For folded queries, which stand at the newest positions. None if each sees every token."""
    if lengths is None and q.shape[1] == 1:
        return None
    behind = np.arange(q.shape[1])[::-1].repeat(q.shape[2] // k.shape[1])[:, None]
    return jnp.arange(k.shape[2]) + behind < (k.shape[2] if lengths is None else lengths[:, None, None, None])


@jax.jit
def _two_einsums(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    scores = jnp.einsum("bhgd,bhtd->bhgt", _folded(q, k.shape[1]), k, preferred_element_type=jnp.float32)
    scores *= q.shape[-1] ** -0.5
    if (seen := _seen(q, k, lengths)) is not None:
        scores = jnp.where(seen, scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgt,bhtd->bhgd", weights, v, preferred_element_type=jnp.float32)


def _torch_sdpa(q: Array, k: Array, v: Array, lengths: Array | None) -> Call:
    import torch

    device, arrays = "cuda" if jax.default_backend() == "gpu" else "cpu", (_folded(q, k.shape[1]), k, v)
    tensors = [torch.from_numpy(np.array(x).view(np.int16)).view(torch.bfloat16).to(device) for x in arrays]
    mask = None if (seen := _seen(q, k, lengths)) is None else torch.from_numpy(np.array(seen)).to(device)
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


def peers_for(queries: int) -> Iterator[tuple[str, Callable[..., Call]]]:
    """Names, and functions from q, head-major k and v, and ragged lengths or None, to a call to time."""
    yield "two einsums", lambda *arrays: functools.partial(_two_einsums, *arrays)
    if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
        yield "PyTorch SDPA", _torch_sdpa
    if queries > 1:
        return
    yield "dot_product_attention", functools.partial(dot_product_attention, "xla")
    if jax.default_backend() == "gpu":
        yield "cuDNN", functools.partial(dot_product_attention, "cudnn")
        yield "cuDNN, folded", folded_cudnn
    if jax.default_backend() == "tpu":
        yield "ragged paged attention", ragged_paged_attention


def last_query(out: Any, q: Array, group: int) -> np.ndarray:
    """The last row's output for its last query, at the first KV head, whether or not the queries were folded."""
    out = np.float32(out) if isinstance(out, Array) else out.float().cpu().numpy()
    return out.reshape(q.shape)[-1, -1, :group] if out.shape == q.shape or q.shape[1] == 1 else out[-1, 0, -group:]
