"""Caches that span hosts, saved and restored through Orbax."""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jkv.cache.trees import Caches, Tree, tree_of
from jkv.errors import KVCacheError
from jkv.saving import host, shards, validation
from jkv.saving.container import FilePath, Limits, Tensor, enforce, parse_json
from jkv.saving.description import CHECKSUMS, Description, Layer
from jkv.saving.files import description_checksum, header_of
from jkv.saving.pairing import paired, spots_of, stack_of
from jkv.spec.placement import Placement


def save_sharded(directory: FilePath, caches: object, *, metadata: dict[str, Any] | None = None) -> None:
    """Writes placed caches to a new Orbax checkpoint, atomically. Every process must call it.

    Args:
        directory: A new folder that all hosts share, or a URL that Orbax takes, such as `gs://bucket/name`.
        caches: A placed cache or stack, or a pytree of them and of recurrent state.
        metadata: As in `save`.
    """
    import orbax.checkpoint as ocp

    root, layers = _location(directory), host.saved_layers(caches)
    _, header = header_of(layers, caches, metadata)
    _, placement = _placed(caches)
    arrays: dict[str, Array] = {}
    for index, (layer, spot) in enumerate(zip(layers, spots_of(caches))):
        own = shards.export(layer, spot) if isinstance(layer, Layer) else shards.export_state(spot.node, placement)
        arrays |= {f"{index}.{name}": array for name, array in own.items()}
    described = ocp.args.JsonSave({**header, CHECKSUMS: description_checksum(header)})
    if root.exists():
        raise FileExistsError(f"{directory} exists; a checkpoint is never overwritten")
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(root, ocp.args.Composite(header=described, tensors=ocp.args.PyTreeSave(arrays)))


def load_sharded(directory: FilePath, *, like: Caches, limits: Limits = Limits()) -> tuple[Caches, dict[str, Any]]:
    """Restores a checkpoint of `save_sharded`, whatever mesh saved it. Every process must call it.

    Args:
        directory: The checkpoint's folder or URL.
        like: Placed caches, real or from `jax.eval_shape`, as in `load`.
        limits: As in `load`.

    Returns:
        The caches and the metadata.
    """
    import orbax.checkpoint as ocp

    root, (tree, placement) = _location(directory), _placed(like)
    description = _description(root, limits)
    spots = paired([layer.name for layer in description.layers], like)
    layouts = validation.layouts_for(description.layers, spots, "auto", limits)

    expected, arguments = {}, {}
    for index, (layer, layout, spot) in enumerate(zip(description.layers, layouts, spots)):
        for name, tensor in shards.tensors_of(layer).items():
            state = spot.node if name == "state" else None
            placed = shards.tensor_sharding(layout) if layout else shards.state_sharding(state, placement)
            expected[f"{index}.{name}"], arguments[f"{index}.{name}"] = tensor, ocp.ArrayRestoreArgs(sharding=placed)
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored = _guarded(lambda: checkpointer.metadata(root / "tensors").item_metadata.tree)
        actual = _guarded(lambda: {name: Tensor(np.dtype(x.dtype), tuple(x.shape)) for name, x in stored.items()})
        validation.check_tensors(expected, actual)
        arrays = _guarded(lambda: checkpointer.restore(root / "tensors", restore_args=arguments))
    values = {
        (spot.leaf, spot.place): shards.restored(i, layer, spot.node, arrays)
        if isinstance(layer, Layer)
        else shards.restored_state(i, arrays)
        for i, (layer, spot) in enumerate(zip(description.layers, spots))
    }
    nodes = [
        shards.join_like([values.pop((name, place)) for place in np.ndindex(stack_of(node))], node)
        for name, node in tree.nodes.items()
    ]
    return jax.tree.unflatten(tree.structure, nodes), description.metadata


def _location(directory: FilePath) -> Any:
    """Orbax's own kind of path, which keeps a URL whole."""
    from etils import epath

    if "://" not in os.fspath(directory):
        return epath.Path(directory).resolve()
    with contextlib.suppress(KeyError):  # for a scheme that it does not know
        if "://" in os.fspath(path := epath.Path(directory)):
            return path
    raise KVCacheError(f"Orbax cannot store to {directory}", "directory")


def _description(root: Any, limits: Limits) -> Description:
    if not root.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(root))
    if not (path := root / "header" / "metadata").exists() or path.is_dir():
        raise KVCacheError(f"{root} is no jkv checkpoint: it has no header", "header")
    enforce(limits, "header_bytes", path.stat().length)
    header = parse_json("header", path.read_bytes())
    if not isinstance(header, dict) or not all(isinstance(v, str) for k, v in header.items() if k != CHECKSUMS):
        raise KVCacheError("the header must map strings to strings", "header")
    checksum = header.pop(CHECKSUMS, None)
    description = validation.parse_description(header, limits)
    validation.check_checksum("description", checksum, description_checksum(header))
    return description


def _guarded(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # Orbax and TensorStore report damage in many types
        raise KVCacheError(f"the checkpoint is damaged: {error!s:.300}", "tensors") from error


def _placed(caches: object) -> tuple[Tree, Placement]:
    tree = tree_of(caches)
    placements = [cache.placement for cache in tree.caches.values()]
    if not tree.rows or None in placements:
        raise KVCacheError("every cache needs a placement; for others, use save and load", "placement")
    return tree, placements[0]  # type: ignore[return-value]
