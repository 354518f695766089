"""The presets, through real caches, beside the peers' own quantizers (needs gguf and mlx)."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import jkv
from benchmarks import simulate
from benchmarks.report import report
from jkv import models
from jkv.models.calibration import gains_from_calibration


def peers() -> dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]]:
    """Each peer's round trip and its bits per element."""
    import gguf
    import mlx.core as mx

    def ggml(kind: gguf.GGMLQuantizationType) -> Callable[[np.ndarray], np.ndarray]:
        return lambda x: gguf.dequantize(gguf.quantize(x, kind), kind)

    def affine(bits: int) -> Callable[[np.ndarray], np.ndarray]:
        return lambda x: np.array(mx.dequantize(*mx.quantize(mx.array(x).astype(mx.float16), 64, bits), 64, bits))

    kinds = gguf.GGMLQuantizationType
    return {
        "gguf Q8_0": (ggml(kinds.Q8_0), 8.5),
        "gguf Q4_0": (ggml(kinds.Q4_0), 4.5),
        "MLX affine 8": (affine(8), 8.5),
        "MLX affine 4": (affine(4), 4.5),
    }


def main() -> None:
    parser = simulate.parser(__doc__)
    parser.add_argument("--presets", nargs="+", default=list(jkv.PRESETS), choices=list(jkv.PRESETS))
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    model, tokenizer = models.load(options.model, dtype="float32"), models.Tokenizer(options.model)
    texts, calibration = simulate.windows(tokenizer, options), models.calibrate(model, tokenizer)

    caches = {}
    for preset in options.presets:
        if gains_from_calibration(preset):
            calibrated = model.init_caches(1, options.context, preset, dtype="bfloat16", calibration=calibration)
            caches[f"{preset}, calibrated"] = calibrated
        if preset != "3bit":
            caches[preset] = model.init_caches(1, options.context, preset, dtype="bfloat16")
    rows = [simulate.row(name, result) for name, result in models.evaluate(model, texts, caches).items()]

    if not options.no_peers:
        judge = simulate.Judge(model, texts)
        for name, (roundtrip, bits) in peers().items():

            def quantize(_: int, *tokens: jnp.ndarray, roundtrip: Callable = roundtrip) -> tuple:
                return tuple(jnp.float32(roundtrip(np.asarray(x))) for x in tokens)

            rows.append(simulate.row(name, judge.score(quantize, None, bits)))
            rows.append(simulate.row(f"{name} + exact tokens", judge.score(quantize, jkv.Exact(), bits)))
    report(f"fidelity-{options.model.split('/')[-1]}-{options.context}", rows)


if __name__ == "__main__":
    main()
