import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkv.encodings import floats
from jkv.encodings.base import Encoded, Encoding, divide, peak, spread, stored_gain, unit_rms
from jkv.errors import freeze, one_of

# The best uniform step for a standard normal variable, and the multipliers tried around it.
_STEPS = {2: 0.9957, 3: 0.586, 4: 0.3352, 5: 0.1881, 6: 0.1041}
TRIALS, _LEAST, _MOST = 16, 0.75, 1.35
ROUNDS = 8  # of refinement; each moves one code

Cost = Callable[[Array], Array]  # of one trial for each vector


@dataclasses.dataclass(frozen=True)
class RotatedInt(Encoding):
    """A fixed rotation, then a uniform grid of 2 to 6 or 8 bits with one scale for each vector."""

    bits: int

    rotated = True
    signed = True
    levels_fit_bfloat16 = True

    def __post_init__(self) -> None:
        freeze(self, bits=one_of("bits", self.bits, (*_STEPS, 8)))

    @property
    def offset(self) -> float:
        return 0.0 if self.bits == 8 else 0.5

    def code_bits(self, dtype: np.dtype) -> int:
        return self.bits

    def native_dtype(self, dtype: np.dtype) -> np.dtype | None:
        return jnp.dtype(jnp.int4 if self.bits <= 4 else jnp.int8)

    def levels(self, encoded: Encoded, dtype: np.dtype, axis: int) -> Array:
        return encoded.codes.astype(jnp.float32)

    def encode(self, x: Array, dtype: np.dtype, direction: Array | None, in_kernel: bool) -> Encoded:
        if self.bits == 8:
            gain, scales = stored_gain(peak(x) * (1 / 127))
            return Encoded(jnp.clip(floats.nearest(divide(x, gain)), -127, 127).astype(jnp.int32), scales)
        return self.search(x, direction, _in_turn if in_kernel else _all_at_once)

    def search(self, x: Array, direction: Array | None, cheapest: Callable[[Cost, Array], Array]) -> Encoded:
        """Below 8 bits. `cheapest(cost, zeros)` gives each vector's best trial, and the first of any that tie."""
        unit, rms = unit_rms(x)
        dim, top = x.shape[-1], 2 ** (self.bits - 1)
        wanted = 0.0 if direction is None else jnp.sum(unit * direction, axis=-1)

        def grid(trial: Array) -> tuple[Array, Array]:
            """One trial's grid points, and what rounding added to them."""
            scaled = unit * spread(self.multiplier(trial), unit)
            points = jnp.clip(floats.nearest(scaled - 0.5), -top, top - 1) + 0.5
            return points, points - scaled

        def cost(trial: Array) -> Array:
            """The squared error, with its part along `direction` counted again.

            The gain takes out the rounding's part along the vector. Sums of the small roundings are precise enough
            for every back end to agree on the best trial.
            """
            _, rounding = grid(trial)
            along = jnp.sum(rounding * unit, axis=-1) * (1 / dim)
            error = jnp.sum(rounding * rounding, axis=-1) - along * along * dim
            if direction is not None:
                error += jnp.square(jnp.sum(rounding * direction, axis=-1) - along * wanted)
            return error / jnp.square(self.multiplier(trial) + along)

        points, _ = grid(cheapest(cost, jnp.zeros_like(rms)))
        gain = dim / jnp.maximum(jnp.sum(points * unit, axis=-1), 1e-9)
        return Encoded((points - 0.5).astype(jnp.int32), stored_gain(rms * gain)[1])

    def multiplier(self, trial: Array) -> Array:
        """The steps of a trial's grid in one RMS."""
        return jnp.exp(trial * (math.log(_MOST / _LEAST) / (TRIALS - 1))) * (_LEAST / _STEPS[self.bits])

    @property
    def refines(self) -> bool:
        return True

    def refine(self, x: Array, encoded: Encoded, directions: Sequence[Array], in_kernel: bool) -> Encoded:
        """Error feedback: moves the code that best cancels the error along the directions by one step, and again.

        The cost is the squared error plus its square along each direction.
        """
        wanted = divide(x, floats.from_bits(encoded.scales[0], jnp.bfloat16))
        curvature = sum(each * each for each in directions) + 1
        is_guided = jnp.sum(curvature - 1 + 0 * x, axis=-1) > 0

        def improve(_: Array, points: Array) -> Array:
            error = points - wanted
            slope = sum((spread(jnp.sum(error * each, axis=-1), x) * each for each in directions), error)
            moved = points + jnp.where(slope > 0, -1.0, 1.0)
            saving = jnp.where(jnp.abs(moved) < 2 ** (self.bits - 1), 2 * jnp.abs(slope) - curvature, 0.0)
            most = jnp.max(saving, axis=-1)
            return jnp.where(saving == spread(jnp.where((most > 0) & is_guided, most, jnp.inf), x), moved, points)

        rounds = ROUNDS if in_kernel else ROUNDS * is_guided.any()
        points = lax.fori_loop(0, rounds, improve, encoded.codes.astype(jnp.float32) + self.offset)
        return encoded._replace(codes=(points - self.offset).astype(jnp.int32))


def _all_at_once(cost: Cost, zeros: Array) -> Array:
    """Fastest in XLA."""
    costs = jax.vmap(lambda trial: cost(zeros + trial))(jnp.arange(TRIALS, dtype=jnp.float32))
    return jnp.argmin(costs, axis=0).astype(jnp.float32)


def _in_turn(cost: Cost, zeros: Array) -> Array:
    """A kernel has no room for all the trials."""

    def attempt(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        trial, best, least = carry
        price = cost(trial)
        return trial + 1, jnp.where(price < least, trial, best), jnp.minimum(price, least)

    return lax.fori_loop(0, TRIALS, attempt, (zeros, zeros, zeros + jnp.inf))[1]
