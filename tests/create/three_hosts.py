"""One of the three workers of test_first_use.py. The trial fails on host 1, except at a head dim of 16."""

import sys
import warnings

import jax
import numpy as np
from jax._src.distributed import global_state

import jkv
from jkv.create import first_use, hosts
from tests.support import make_spec, refused

address, me = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 3, me, cluster_detection_method="deactivate", coordinator_bind_address=address)
first_use._remembered_failure = lambda layout, _: "they are wrong" if me == 1 and layout.spec.head_dim > 16 else None
hosts._GRACE = 200
warnings.simplefilter("ignore")


def is_trusted(dim, *members):
    mesh = members and jax.sharding.Mesh(np.take(jax.devices(), members), ("x",))
    placement = jkv.Placement(mesh, batch="x") if members else None
    return first_use.is_trusted(jkv.backends.layout_for(make_spec(jkv.Full(8), dim=dim), "xla", placement, 0))


if me < 2:  # the third host never calls
    assert is_trusted(16, 0, 1) and not is_trusted(32, 0, 1)
if me != 1:
    assert is_trusted(32, 0, 2)
assert is_trusted(16) and not is_trusted(32)

hosts._GRACE = 0
assert me or is_trusted(48)  # alone
global_state.client.wait_at_barrier("late", 200_000)
if me == 1:
    with refused("other hosts have taken the kernels"):
        is_trusted(48)
global_state.client.wait_at_barrier("done", 200_000)
