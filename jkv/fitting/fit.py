"""Choosing each layer's formats for a model, by spending memory where it lowers the divergence most."""

import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from jkv.cache.kvcache import KVCache, is_cache
from jkv.calibration.given import Calibration
from jkv.errors import KVCacheError, one_of
from jkv.fitting.fidelity import Forward, Reference, bits_per_element, elements_of, emptied_like, empty_tree, measured
from jkv.fitting.fitted import Fitted, FittedLayer
from jkv.fitting.survey import DENSE, SMALLEST, TRIALS, Survey, sampled
from jkv.inputs import Numbers
from jkv.saving.pairing import spots_of
from jkv.spec.layer import PRESETS, Preset

_ATTEMPTS = 4  # at a target for the divergence
_MARGIN = 0.9  # an attempt aims a little below it
# One cache's choices: an array `[choices, 2]` of bytes and of the divergence to expect.
Menu = np.ndarray


def fit(
    forward: Forward,
    caches: object,
    *,
    bits: float | None = None,
    kl: float | None = None,
    preset: str | None = None,
    valid: Numbers | None = None,
    progress: bool = True,
) -> Fitted:
    """Calibrates every layer of a model, and chooses its formats. It runs the model 8 times, or up to 11 for `kl`.

    Args:
        forward: Runs your model on a sample text, as in `fidelity`. Its attention must call `jkv.attend`.
            About 1,000 tokens of ordinary text are enough, and fewer than 32 are refused.
        caches: Empty caches, in any pytree. Their logical dtypes are kept, and their formats are ignored.
        bits: The most bits for each element, with everything counted at the capacity of `caches`.
        kl: Instead of `bits`, the most divergence to allow on the sample, in nats, for the least memory.
        preset: Instead of either, a name in `jkv.PRESETS` for every layer. It then only calibrates, in one pass.
        valid: As in `fidelity`.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The formats and calibrations, and unless `preset` was given their fidelity on the sample.

    Raises:
        KVCacheError: If the target cannot be met. It names the best that was found.
    """
    from tqdm import tqdm

    if sum(target is not None for target in (bits, kl, preset)) != 1:
        raise KVCacheError("fit needs one target: bits, kl or preset", "bits")
    if preset is not None:
        return _calibrated(forward, caches, preset)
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

        sample = sampled(counted, tree)
        reference, calibrations = Reference.of(sample.logits, sample.filled, valid), sample.calibrations
        survey = Survey(counted, tree, sample, reference)
        del sample  # with its filled caches
        for trial in TRIALS:
            survey.try_out(*trial)
        costs = list(survey.costs())
        menus = [
            np.array([(_shaped(c, choice).nbytes, x) for choice, x in own.items()]) for c, own in zip(layers, costs)
        ]

        def attempt(chosen: Sequence[int]) -> Fitted:
            specs = [list(own)[i].applied(cache.spec) for own, i, cache in zip(costs, chosen, layers)]
            fitted = list(map(emptied_like, layers, specs, calibrations))
            return Fitted(_layers(caches, fitted, calibrations), measured(counted, tree, fitted, reference))

        if bits is not None:
            return attempt(within_bytes(menus, bits * sum(map(elements_of, layers)) / 8))
        return _least_within(float(target), menus, attempt)


def _calibrated(forward: Forward, caches: object, preset: str) -> Fitted:
    tree, choice = empty_tree(caches), PRESETS[one_of("preset", preset, PRESETS)]
    shaped = [_shaped(cache, choice) for cache in tree.caches.values()]
    return Fitted(_layers(caches, shaped, sampled(forward, tree).calibrations), None, bits_per_element(shaped))


def _layers(caches: object, fitted: list[KVCache], calibrations: list[list[Calibration]]) -> tuple[FittedLayer, ...]:
    names = (spot.name for spot in spots_of(caches) if is_cache(spot.node))
    pairs = ((cache, calibration) for cache, own in zip(fitted, calibrations) for calibration in own)
    return tuple(FittedLayer(next(names), cache.spec, own, bits_per_element([cache])) for cache, own in pairs)


def _shaped(cache: KVCache, choice: Preset) -> KVCache:
    return emptied_like(cache, choice.applied(cache.spec), abstract=True)


def _smallest(cache: KVCache) -> KVCache:
    return min(_shaped(cache, SMALLEST), _shaped(cache, DENSE), key=lambda each: each.nbytes)


def _least_within(kl: float, menus: Sequence[Menu], attempt: Callable[[Sequence[int]], Fitted]) -> Fitted:
    """Each attempt corrects the expected divergence by what was measured."""
    results: dict[tuple[int, ...], Fitted] = {}
    aim = kl * _MARGIN
    for left in reversed(range(_ATTEMPTS)):
        chosen = tuple(within_kl(menus, aim))
        if not left and all(each.kl > kl for each in results.values()):
            chosen = (0,) * len(menus)  # dense, whatever else the survey took to be as good
        if chosen not in results:
            results[chosen] = attempt(chosen)
        if _MARGIN**2 * kl < (found := results[chosen].kl) <= kl:
            break
        aim = totals(menus, chosen)[1] * kl * _MARGIN / max(found, 1e-12)
    if met := [each for each in results.values() if each.kl <= kl]:
        return min(met, key=lambda each: each.bits_per_element)
    best = min(results.values(), key=lambda each: each.kl)
    found_text = f"the best found is {best.kl:.3g} at {best.bits_per_element:.2f} bits; try a wider logical dtype"
    raise KVCacheError(f"kl={kl} cannot be met: {found_text}", "kl")


def within_bytes(menus: Sequence[Menu], budget: float) -> list[int]:
    """A choice from each menu. It starts from the smallest, and takes the best bargain that fits, again and again."""
    return _climb(menus, budget, -np.inf)


def within_kl(menus: Sequence[Menu], target: float) -> list[int]:
    """The same, until the expected divergence is low enough."""
    return _climb(menus, np.inf, target)


def totals(menus: Sequence[Menu], chosen: Sequence[int]) -> np.ndarray:
    return np.sum([menu[i] for menu, i in zip(menus, chosen)], 0)


def _climb(menus: Sequence[Menu], budget: float, target: float) -> list[int]:
    chosen = [int(np.lexsort(menu.T[::-1])[0]) for menu in menus]
    while (total := totals(menus, chosen))[1] > target:
        bargains = []
        for menu, current in zip(menus, chosen):
            more, change = (menu - menu[current]).T
            # What goes beyond the target is worth nothing.
            gained = np.minimum(-change, total[1] - target)
            bargains.append(np.where(total[0] + more <= budget, gained / np.maximum(more, 1), 0))
        best = int(np.argmax([each.max() for each in bargains]))
        if bargains[best].max() <= 0:
            break
        chosen[best] = int(bargains[best].argmax())
    return chosen
