"""The result of `fit`."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from jkv.cache.kvcache import is_cache
from jkv.cache.trees import Caches
from jkv.calibration.given import Calibration
from jkv.create.empty import init
from jkv.encodings import Dense
from jkv.errors import KVCacheError
from jkv.fitting.fidelity import Fidelity, emptied_like, empty_tree
from jkv.saving import files
from jkv.saving.container import FilePath, Limits, Reader
from jkv.saving.pairing import paired
from jkv.spec.layer import SHAPE_FIELDS, CacheSpec, Preset
from jkv.spec.retention import Full
from jkv.units import table_html, table_text


class FittedLayer(NamedTuple):
    name: str
    spec: CacheSpec
    calibration: Calibration | None
    bits_per_element: float

    @property
    def choice(self) -> Preset:
        """Its encodings, for any logical dtype."""
        formats = (self.spec.key_format, self.spec.value_format)
        keys, values = (Dense() if type(each.encoding) is Dense else each.encoding for each in formats)
        return Preset(keys, values, self.spec.exact)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """Each layer's formats and calibration, as `jkv.fit` chose them. It prints as a table.

    Attributes:
        layers: For each layer, its `name`, `spec`, `calibration` and `bits_per_element`.
        fidelity: As measured on the sample that was fitted to. Other text may score a little worse.
            None after `fit(preset=...)`, which measures nothing.
    """

    layers: tuple[FittedLayer, ...]
    fidelity: Fidelity | None
    _bits: float = math.nan  # where no fidelity tells them

    @property
    def bits_per_element(self) -> float:
        """With everything counted, at the capacity of the caches that were fitted."""
        return self.fidelity.bits_per_element if self.fidelity else self._bits

    @property
    def kl(self) -> float:
        """Measured on the sample."""
        if self.fidelity is None:
            raise KVCacheError("fit(preset=...) measures no KL; call jkv.fidelity on the result of apply", "kl")
        return self.fidelity.kl

    def apply(self, caches: Caches) -> Caches:
        """Empty caches in these formats, with these calibrations.

        Args:
            caches: Empty caches for the same layers, real or from `jax.eval_shape`. They give the result its batch,
                capacity, retention, logical dtypes, paging and placement. Layers pair as in `jkv.load`.
        """
        tree = empty_tree(caches)
        slots = paired([layer.name for layer in self.layers], tree.rebuilt(tree.caches.values(), lambda *_: None))
        by_slot, made = {(slot.leaf, slot.place): layer for slot, layer in zip(slots, self.layers)}, []
        for name, cache in tree.caches.items():
            layers = [layer for (leaf, _), layer in sorted(by_slot.items(), key=lambda x: x[0]) if leaf == name]
            for field in SHAPE_FIELDS:
                if (wanted := getattr(cache.spec, field)) != (own := getattr(layers[0].spec, field)):
                    raise KVCacheError(f"layer {name} has {field} {wanted}, and was fitted with {own}", field)
            if len({layer.choice for layer in layers}) > 1:
                raise KVCacheError(f"the stack {name} would need several formats; fit it as a stack", "caches")
            made.append(emptied_like(cache, layers[0].choice.applied(cache.spec), [x.calibration for x in layers]))
        return tree.rebuilt(made)

    def save(self, path: FilePath) -> None:
        """Writes a cache file with no tokens, which is validated like any other when it is loaded."""
        specs = (dataclasses.replace(layer.spec, retention=Full(1), rollback=0) for layer in self.layers)
        caches = [init(spec, 1, backend="xla", calibration=x.calibration) for spec, x in zip(specs, self.layers)]
        rows = [[layer.name, layer.bits_per_element] for layer in self.layers]
        figures = {"fidelity": vars(self.fidelity)} if self.fidelity else {"bits_per_element": self._bits}
        files.save(path, caches, metadata={"fitted": {"layers": rows, **figures}})

    @classmethod
    def load(cls, path: FilePath) -> "Fitted":
        """Reads a file of `save`."""
        caches, metadata = files.load(path, backend="xla")
        caches = list(filter(is_cache, jax.tree.leaves(caches, is_leaf=is_cache)))
        try:
            saved = metadata["fitted"]
            pairs = zip(saved["layers"], caches, strict=True)
            layers = tuple(FittedLayer(str(name), c.spec, c.calibration, float(bits)) for (name, bits), c in pairs)
            if "fidelity" not in saved:
                return cls(layers, None, float(saved["bits_per_element"]))
            return cls(layers, _fidelity(saved["fidelity"]))
        except (KeyError, TypeError, ValueError):
            raise KVCacheError(f"{path} holds caches, but no result of jkv.fit", "metadata") from None

    def _rows(self) -> list[list[str]]:
        rows = [["layer", "keys", "values", "exact tokens", "bits"]]
        for name, spec, _, bits in self.layers:
            values = "in the keys" if spec.latent else str(spec.value_format)
            exact = f"{spec.exact.first} + {spec.exact.recent}" if spec.exact else "-"
            rows.append([name, str(spec.key_format), values, exact, f"{bits:.2f}"])
        return rows

    def _summary(self) -> str:
        measure = f", and a KL of {self.kl:.2g} measured on the fitting sample" if self.fidelity else ""
        return f"{self.bits_per_element:.2f} bits an element{measure}"

    def __repr__(self) -> str:
        return f"{table_text(self._rows(), left=3)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return f"{table_html(self._rows())}<p>{self._summary()}</p>"


def check_file(path: FilePath) -> None:
    """As far as that needs no device."""
    with open(path, "rb") as file:
        if "fitted" not in files.examine(Reader(file, Limits()), Limits()).metadata:
            raise KVCacheError(f"{path} holds caches, but no result of jkv.fit", "metadata")


def _fidelity(figures: dict[str, Any]) -> Fidelity:
    """What files of 0.2.0 hold as `perplexity_ratio` is only `exp(kl)`."""
    names = ("bits_per_element", "kl", "kl_standard_error", "top_token_agreement")
    floats = {name: float(figures[name]) for name in names}
    return Fidelity(**floats, perplexity_ratio=None, scored_tokens=int(figures["scored_tokens"]))
