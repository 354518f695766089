"""The passes in which `fit` learns a model: its calibrations, then what each format costs in each layer."""

import math
import operator
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import on_host
from jkv.cache.faults import raise_faults
from jkv.cache.kvcache import KVCache, calibration_state, lenient
from jkv.cache.probes import attach, probe_of
from jkv.cache.trees import Tree
from jkv.calibration import noise
from jkv.calibration.given import Calibration, check_calibration, from_moments
from jkv.calibration.state import levels_of
from jkv.encodings import Dense, RotatedInt
from jkv.errors import KVCacheError
from jkv.fitting.fidelity import Forward, Reference, emptied_like, run, unquantized
from jkv.fitting.probes import Sampler, Trial
from jkv.spec.layer import Exact, Preset
from jkv.spec.reach import Reach

# Each gets a pass: bits, and exact recent tokens.
TRIALS = ((3, 16), (4, 16), (5, 16), (6, 16), (4, 8), (4, 4))
# A bit more quarters the squared error, so the ends follow from their neighbours.
_EXTRAPOLATED = {2: (3, 3.5), 8: (6, 1 / 16)}
_TRIAL_BITS = 3  # a trial's errors are scaled to this many bits, to stand out from the rounding of the model's own sums
_TRUST = 0.7  # the power to which differences between layers are believed
_LEAST_TOKENS = 32  # with fewer, so many are exact that every format looks free

SMALLEST = Preset(RotatedInt(2), RotatedInt(2), Exact(1, 4))
DENSE = Preset(Dense(), Dense(), None)


class Sample(NamedTuple):
    """What the first pass finds."""

    logits: Array
    filled: list[KVCache]
    calibrations: list[list[Calibration]]  # for each cache, of each of its layers
    takes_exact: list[bool]  # whether the model's calls allow that cache exact tokens


def sampled(forward: Forward, tree: Tree) -> Sample:
    logits, filled = run(forward, tree, (attach(unquantized(c), Sampler.empty(c)) for c in tree.caches.values()))
    calibrations, takes_exact = [], []
    for name, cache in zip(tree.caches, filled):
        sampler: Sampler = jax.tree.map(on_host, probe_of(cache))
        if not sampler.keys.size.any(-1).all():
            raise KVCacheError(f"the sample gives layer {name} fewer than 2 tokens", "forward")
        if not sampler.queries.size.any(-1).all():
            raise KVCacheError(f"no query reached layer {name}; its attention must call jkv.attend", "forward")
        layers = (jax.tree.map(operator.itemgetter(i), sampler) for i in np.ndindex(cache.lengths.shape[:-1]))
        found = (from_moments(each.queries, each.keys) for each in layers)
        calibrations.append([check_calibration(each, *each.key_mean.shape) for each in found])
        takes_exact.append(not sampler.looks_back.any())
    return Sample(logits, filled, calibrations, takes_exact)


class Survey:
    """Each layer's squared output errors under each trial, and how much divergence one unit of them causes."""

    def __init__(self, forward: Forward, tree: Tree, sample: Sample, reference: Reference) -> None:
        for name, cache in zip(tree.caches, sample.filled):
            if (seen := reference.tokens_seen(cache)) < (least := min(_LEAST_TOKENS, Reach(cache.spec).max_length)):
                raise KVCacheError(
                    f"the sample is too short to tell formats apart: it gives layer {name} {seen} tokens, "
                    f"and fit needs {least} or more; about 1,000 are good",
                    "forward",
                )
        self._forward, self._tree, self._reference = forward, tree, reference
        self._calibrations, self._takes_exact = sample.calibrations, sample.takes_exact
        self._bounds = np.cumsum([0, *map(len, sample.calibrations)])  # of each cache's layers
        self._errors: dict[tuple[int, int], np.ndarray] = {}  # [layers, keys and values]
        self._noise: dict[int, list[float]] = {}  # by the keys' bits, for each cache
        # For each pass and scored token: its divergence, the layer that was chosen, and that layer's errors.
        self._tokens: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def try_out(self, bits: int, recent: int) -> None:
        layers, tokens = self._bounds[-1], self._reference.outputs.shape[1]
        # The tokens that no layer gets show the divergence that comes from earlier tokens and from rounding.
        owners = np.random.default_rng(len(self._errors)).permutation(tokens) % (layers + math.ceil(layers / 4))
        gain = 2.0 ** (bits - _TRIAL_BITS)
        caches = [
            attach(unquantized(cache), self._trial(i, cache, bits, recent, owners, gain))
            for i, cache in enumerate(self._tree.caches.values())
        ]
        with warnings.catch_warnings():  # the caller has not chosen these formats
            warnings.filterwarnings("ignore", ".* blur attention")
            logits, filled = run(self._forward, self._tree, caches)
        errors = []
        for name, cache in zip(self._tree.caches, filled):
            for shadow in probe_of(cache).shadows:
                raise_faults({name: shadow})
            own = on_host(probe_of(cache).errors).astype(np.float64).sum(-2).reshape(-1, len(probe_of(cache).shadows))
            errors.append(np.pad(own, ((0, 0), (0, 2 - own.shape[1]))))
        self._errors[bits, recent] = np.concatenate(errors)
        self._noise[bits] = [levels_of(calibration_state(probe_of(cache).shadows[0]).noise).max() for cache in filled]
        kl = self._reference.scores(logits)[0]
        blamed = np.minimum(owners[self._reference.scored.nonzero()[1]], layers)
        self._tokens.append((kl, blamed, np.append(self._errors[bits, recent].sum(1) * gain**2, 0)[blamed]))

    def _trial(self, index: int, cache: KVCache, bits: int, recent: int, owners: np.ndarray, gain: float) -> Trial:
        rows, encoding, exact = cache.lengths.shape, RotatedInt(bits), self._exact_tokens(index, recent)
        choices = [Preset(encoding, Dense(), exact), Preset(Dense(), encoding, exact)][: 2 - cache.spec.latent]
        empty = (emptied_like(cache, c.applied(cache.spec), self._calibrations[index]) for c in choices)
        shadows = tuple(map(lenient, empty))
        layers = np.arange(*self._bounds[index : index + 2]).reshape(*rows[:-1], 1, 1)
        chosen = jnp.asarray(np.broadcast_to(owners == layers, (*rows, len(owners))))
        errors = jnp.zeros((*rows, len(shadows)), jnp.float32)
        return Trial(shadows, errors, chosen, jnp.full(rows, gain, jnp.float32), jnp.zeros(rows, jnp.int32))

    def costs(self) -> Iterator[dict[Preset, float]]:
        """For each cache, the divergence to expect from each choice. The first is dense."""
        sensitivity, base = self._sensitivity(), self._errors[4, 16] + 1e-30
        by_bits = {bits: errors for (bits, recent), errors in self._errors.items() if recent == 16}
        by_bits |= {bits: by_bits[near] * factor for bits, (near, factor) in _EXTRAPOLATED.items()}
        by_recent = {recent: errors / base for (bits, recent), errors in self._errors.items() if bits == 4}
        for index, cache in enumerate(self._tree.caches.values()):
            start, end = self._bounds[index : index + 2]
            costs = {DENSE: 0.0}
            for recent, growth in by_recent.items():
                kl = {
                    bits: (sensitivity[:, None] * errors * growth)[start:end].sum(0) for bits, errors in by_bits.items()
                }
                for keys in kl:
                    for values in [keys] if cache.spec.latent else kl:
                        choice = Preset(RotatedInt(keys), RotatedInt(values), self._exact_tokens(index, recent))
                        costs[choice] = kl[keys][0] * self._risk(index, keys) + kl[values][1]
            yield costs

    def _exact_tokens(self, index: int, recent: int) -> Exact | None:
        """They never fill a layer's whole span, or its trials would read no code."""
        span = list(self._tree.caches.values())[index].spec.retention.span
        return Exact(1, recent if 1 + recent < span else span // 4) if self._takes_exact[index] else None

    def _risk(self, index: int, bits: int) -> float:
        """Keys that `check` would nearly warn of may be harmless on the sample, but are a last resort."""
        near, factor = _EXTRAPOLATED.get(bits, (bits, 1))
        return 100 if self._noise[near][index] * factor**0.5 > 0.7 * noise.WARNING_LEVEL else 1

    def _sensitivity(self) -> np.ndarray:
        layers = self._bounds[-1]
        kl, blamed, exposure = map(np.concatenate, zip(*self._tokens))
        counts, sums, exposures = (np.bincount(blamed, x, layers + 1) for x in (None, kl, exposure))
        background = sums[-1] / max(counts[-1], 1)
        own = np.maximum(sums - background * counts, sums / 4)[:-1]
        # One token's worth of the average keeps a layer that drew few tokens from looking harmless.
        errors = self._errors[_TRIAL_BITS, 16].sum(1)
        sensitivity = (own + own.sum() / max(counts[:-1].sum(), 1) + 1e-12) / (exposures[:-1] + errors + 1e-30)
        # Another text leans on other layers, so the differences between them are trusted only in part.
        harm = sensitivity * errors + 1e-30
        return sensitivity * (np.median(harm) / harm) ** (1 - _TRUST)
