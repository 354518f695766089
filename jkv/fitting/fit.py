"""Choosing each layer's formats for a model."""

import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from jkv.errors import KVCacheError
from jkv.fitting import budget
from jkv.fitting.empty import emptied_like, empty_tree
from jkv.fitting.fidelity import Forward, bits_per_element, elements_of, measured
from jkv.fitting.fitted import Fitted, FittedLayer
from jkv.fitting.survey import DENSE, SMALLEST, TRIALS, Survey, sampled
from jkv.inputs import Numbers
from jkv.saving.pairing import slots_of
from jkv.spec import Preset
from jkv.state.cache import KVCache

_ATTEMPTS = 4  # at a target for the divergence
_MARGIN = 0.9  # an attempt aims a little below it


def fit(
    forward: Forward,
    caches: object,
    *,
    bits: float | None = None,
    kl: float | None = None,
    valid: Numbers | None = None,
    progress: bool = True,
) -> Fitted:
    """Calibrates every layer of a model, and chooses its formats. It runs the model 8 times, or up to 11 for `kl`.

    Args:
        forward: Runs your model on a sample text, as in `fidelity`. Its attention must call `jkv.attend`.
            About 1,000 tokens of ordinary text are enough.
        caches: Empty caches, in any pytree. Their logical dtypes are kept, and their formats are ignored.
        bits: The most bits for each element, with everything counted at the capacity of `caches`.
        kl: Instead of `bits`, the most divergence to allow on the sample, in nats, for the least memory.
        valid: As in `fidelity`.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The formats and calibrations, and their fidelity on the sample.

    Raises:
        KVCacheError: If the target cannot be met. It names the best that was found.
    """
    from tqdm import tqdm

    if (bits is None) == (kl is None):
        raise KVCacheError("fit needs one target: bits or kl", "bits")
    field, target = ("kl", kl) if bits is None else ("bits", bits)
    if isinstance(target, bool) or not (isinstance(target, numbers.Real) and 0 < float(target) < math.inf):
        raise KVCacheError(f"{field} must be a positive number, got {target!r:.80}", field)
    tree = empty_tree(caches)
    layers = list(tree.caches.values())
    if bits is not None and bits < (least := bits_per_element(map(_smallest, layers))):
        raise KVCacheError(
            f"bits={bits} cannot be met: at this capacity, the smallest formats take {least:.2f}", "bits"
        )

    with tqdm(desc="fit", total=2 + len(TRIALS), unit="pass", leave=False, disable=not progress) as bar:

        def counted(caches: object) -> tuple:
            result = forward(caches)
            bar.total = max(bar.total, bar.n + 1)
            bar.update()
            return result

        reference, calibrations, _ = sample = sampled(counted, tree, valid)
        survey = Survey(counted, tree, sample)
        for trial in TRIALS:
            survey.try_out(*trial)
        costs = list(survey.costs())
        menus = [
            np.array([(_shaped(c, choice).nbytes, x) for choice, x in own.items()]) for c, own in zip(layers, costs)
        ]

        def attempt(chosen: Sequence[int]) -> Fitted:
            specs = [list(own)[i].applied(cache.spec) for own, i, cache in zip(costs, chosen, layers)]
            fitted, rows = list(map(emptied_like, layers, specs, calibrations)), []
            names = (slot.name for slot in slots_of(caches) if slot.leaf in tree.caches)
            for cache, own in zip(fitted, calibrations):
                rows += [FittedLayer(next(names), cache.spec, each, bits_per_element([cache])) for each in own]
            return Fitted(tuple(rows), measured(counted, tree, fitted, reference))

        if bits is not None:
            return attempt(budget.within_bytes(menus, bits * sum(map(elements_of, layers)) / 8))
        return _least_within(float(target), menus, attempt)


def _shaped(cache: KVCache, choice: Preset) -> KVCache:
    return emptied_like(cache, choice.applied(cache.spec), abstract=True)


def _smallest(cache: KVCache) -> KVCache:
    return min(_shaped(cache, SMALLEST), _shaped(cache, DENSE), key=lambda each: each.nbytes)


def _least_within(kl: float, menus: Sequence[budget.Menu], attempt: Callable[[Sequence[int]], Fitted]) -> Fitted:
    """Each attempt corrects the expected divergence by what was measured."""
    results: dict[tuple[int, ...], Fitted] = {}
    aim = kl * _MARGIN
    for left in reversed(range(_ATTEMPTS)):
        if not left and all(each.kl > kl for each in results.values()):
            aim = 0
        if (chosen := tuple(budget.within_kl(menus, aim))) not in results:
            results[chosen] = attempt(chosen)
        if _MARGIN**2 * kl < (found := results[chosen].kl) <= kl:
            break
        aim = budget.totals(menus, chosen)[1] * kl * _MARGIN / max(found, 1e-12)
    if met := [each for each in results.values() if each.kl <= kl]:
        return min(met, key=lambda each: each.bits_per_element)
    best = min(results.values(), key=lambda each: each.kl)
    found_text = f"the best found is {best.kl:.3g} at {best.bits_per_element:.2f} bits; try a wider logical dtype"
    raise KVCacheError(f"kl={kl} cannot be met: {found_text}", "kl")
