"""jkv caches for Flax: attached to an existing NNX model, or in layers for a new one."""

from jkv.flax.attachment import attach, caches, detach, padding, set_caches
from jkv.flax.layers import Attention, LinenAttention

__all__ = ["Attention", "LinenAttention", "attach", "caches", "detach", "padding", "set_caches"]
