"""One of the two workers of test_sharding.py."""

import sys

import jax
import numpy as np

import jkv
from jkv.arrays import on_host
from tests.model import Model
from tests.support import assert_close, make_spec, random_qkv, refused

address, path, index = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
spec, rng = make_spec(jkv.Full(30), "4bit", heads=4), np.random.default_rng(0)
model = Model(spec, 2)


def empty(shape):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("data", "model"))
    return jkv.init(spec, 2, placement=jkv.Placement(mesh, batch="data", heads="model"))


def stacked(cache):
    return jax.tree.map(lambda x: jax.numpy.stack([x, x]), cache)


def step(cache, count):
    tokens = random_qkv(rng, spec, 2, count)
    out, cache = jkv.attend(cache, *tokens)
    assert_close(on_host(out), model.attend(*tokens), spec)
    return cache


cache = step(empty((2, 2)), 25)
assert not cache.lengths.is_fully_addressable
with refused("row 1"):
    jkv.trim(cache, [0, 26])
jkv.save_sharded(path, [cache, stacked(cache)])
(cache, stack), _ = jkv.load_sharded(path, like=[empty((1, 4)), stacked(empty((1, 4)))])
assert (on_host(stack._codes) == on_host(cache._codes)).all()
step(cache, 2)
