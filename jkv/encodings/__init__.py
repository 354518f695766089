"""How one vector becomes integer codes and 16-bit scales. One file an encoding, registered here."""

from jkv.encodings.affine import Affine
from jkv.encodings.base import Encoded, Encoding
from jkv.encodings.dense import Dense
from jkv.encodings.fp8 import Fp8
from jkv.encodings.polar import TurboQuantPolar
from jkv.encodings.rotated_int import RotatedInt

__all__ = ["ENCODINGS", "Affine", "Dense", "Encoded", "Encoding", "Fp8", "RotatedInt", "TurboQuantPolar"]

# Saved files name an encoding by its key here.
ENCODINGS: dict[str, type[Encoding]] = {
    kind.__name__: kind for kind in (Dense, Fp8, RotatedInt, TurboQuantPolar, Affine)
}
