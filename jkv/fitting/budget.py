"""Spending memory where it lowers the divergence most."""

from collections.abc import Sequence

import numpy as np

# One cache's choices: an array `[choices, 2]` of bytes and of the divergence to expect.
Menu = np.ndarray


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
