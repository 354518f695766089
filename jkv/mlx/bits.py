"""Between MLX's token-major arrays `[heads, tokens, n]` and jkv's tensors `[heads, n, tokens]`."""

import numpy as np

from jkv.cache.record import Part
from jkv.encodings import Affine


def _stream_to_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """MLX packs a vector as one little-endian bit stream, in which eight codes fill `bits` bytes."""
    groups = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape[:-1], words.shape[-1] * 4 // bits, bits)
    wide = sum(groups[..., i].astype(np.uint64) << np.uint64(8 * i) for i in range(bits))
    codes = np.stack([((wide >> np.uint64(bits * i)) & np.uint64(2**bits - 1)).astype(np.uint32) for i in range(8)], -1)
    return codes.reshape(*words.shape[:-1], codes.shape[-2] * 8)


def _codes_to_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    wide = np.asarray(sum(codes[..., i::8].astype(np.uint64) << np.uint64(bits * i) for i in range(8)), order="C")
    groups = np.ascontiguousarray(wide[..., None].view(np.uint8)[..., :bits])
    return groups.reshape(*codes.shape[:-1], codes.shape[-1] // 8 * bits).view(np.uint32)


def to_tensors(part: Part, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    """From plain vectors, or from codes, scales and biases."""
    encoding, tensors = part.format.encoding, {}
    if isinstance(encoding, Affine):
        codes, pairs = _stream_to_codes(arrays[0], encoding.bits), np.stack(arrays[1:], -1)
        tensors["scales"] = np.ascontiguousarray(pairs).view(np.uint16).reshape(*codes.shape[:2], len(part.scales))
    else:
        codes = arrays[0].view(f"u{arrays[0].itemsize}").astype(np.uint32)
    words = np.zeros((*codes.shape[:2], part.rows.stop - part.rows.start), np.uint32)
    for field in part.fields:
        own = words[..., field.row - part.rows.start :]
        for plane, start in enumerate(range(0, part.dim, field.words)):
            piece = field.deposit(codes[..., start : start + field.words], plane)  # type: ignore[arg-type]
            own[..., : piece.shape[-1]] |= piece
    return {name: x.swapaxes(1, 2) for name, x in (tensors | {"codes": words}).items()}


def from_tensors(part: Part, tensors: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The inverse of `to_tensors`."""
    encoding, dtype, words = part.format.encoding, part.format.dtype, tensors["codes"].swapaxes(1, 2)
    codes = np.zeros((*words.shape[:2], part.dim), np.uint32)
    for field in part.fields:
        own = words[..., field.row - part.rows.start :][..., : field.words]
        planes = [field.extract(own, plane) for plane in range(field.planes)]  # type: ignore[arg-type]
        codes |= np.concatenate(planes, -1)[..., : part.dim] << field.shift
    if not isinstance(encoding, Affine):
        return [codes.astype(f"u{dtype.itemsize}").view(dtype)]
    pairs = np.ascontiguousarray(tensors["scales"].swapaxes(1, 2)).view(dtype)
    return [_codes_to_stream(codes, encoding.bits), pairs[..., 0::2], pairs[..., 1::2]]
