"""Measure how far each preset moves a model's predictions."""

import argparse
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from jkv.cli import common
from jkv.cli.common import printable, say
from jkv.cli.fit import fitted_for, with_formats
from jkv.errors import KVCacheError, integer
from jkv.saving.container import replacing
from jkv.spec.format import DTYPES
from jkv.units import table_text

_LEAST_TOKENS = 32


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_presets(parser)
    common.add_fit(parser, "also score formats chosen for each layer, within so many bits an element")
    common.add_keep(parser, "also score each format with only so many tokens kept in each head")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to score (default: built-in prose)")
    parser.add_argument("--context", type=common.positive, default=2048, help="tokens in a window (default: 2048)")
    parser.add_argument("--windows", type=common.positive, default=2, help="the most to score (default: 2)")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="of the caches (default: bfloat16)")
    parser.add_argument("--no-calibration", action="store_true", help="keep the caches from calibrating themselves")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw KL against bits, as .png, .svg or .pdf")


def run(options: argparse.Namespace) -> None:
    from jkv import models
    from jkv.models.calibration import gains_from_calibration, held_out_text
    from jkv.models.checkpoint import Checkpoint
    from jkv.models.dropping import LEAST_KEEP, ROOM

    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise KVCacheError(f"--plot must end in .png, .svg or .pdf, got {options.plot}", "plot")
    checkpoint, tokenizer = Checkpoint(options.model), models.Tokenizer(options.model)
    context = min(options.context, checkpoint.config.max_positions)
    most = context * options.windows * common.CHARACTERS_PER_TOKEN
    tokens = tokenizer.encode(common.read_text(options.text, most) if options.text else held_out_text()[:most])
    if (length := min(context, len(tokens))) < _LEAST_TOKENS:
        raise KVCacheError(f"a window needs at least {_LEAST_TOKENS} tokens, got {length}", "text")
    texts = np.reshape(tokens[: min(options.windows, len(tokens) // length) * length], (-1, length))
    if options.keep and integer("--keep", options.keep, LEAST_KEEP) + ROOM + _LEAST_TOKENS > length:
        raise KVCacheError(f"--keep {options.keep} drops next to nothing from a window of {length} tokens", "keep")
    if options.plot:
        common.check_output("--plot", options.plot, [options.text, *checkpoint.paths()])

    model = checkpoint.load()
    fitted = options.fit and fitted_for(model, tokenizer, checkpoint.fingerprint, options.fit, length, options.dtype)
    caches, calibrated = {}, []
    for keep in dict.fromkeys([None, options.keep]):
        suffix = f", keep {keep}" if keep else ""
        empty = functools.partial(model.init_caches, 1, length, dtype=options.dtype, keep=keep)
        for preset in common.presets(options):
            learns = gains_from_calibration(preset) and not options.no_calibration
            caches[preset + suffix] = empty(preset, calibration=None if learns else False)
            calibrated += [preset + suffix] * learns
        if fitted:
            calibrated.append(name := f"fit {options.fit:g}{suffix}")
            caches[name] = with_formats(fitted, empty())
    say(f"scoring {len(texts)} x {length} tokens against a float32 cache")
    with common.progress_bar("eval", texts.size * (len(caches) + 1)) as bar:
        results = models.evaluate(model, texts, caches, progress=bar.update)

    if options.json:
        rows = [{"preset": p, "calibrated": p in calibrated, **dataclasses.asdict(r)} for p, r in results.items()]
        print(json.dumps({"model": options.model, "context": length, "windows": len(texts), "results": rows}, indent=2))
    else:
        header = ["preset", "bits", "KL", "std. error", "top token", "perplexity ratio"]
        print(table_text([header, *([preset, *_cells(result)] for preset, result in results.items())]))
    if options.plot:
        _plot(options.plot, options.model, results)


def _cells(r: Any) -> list[str]:
    divergence = f"{r.kl:.5f}", f"{r.kl_standard_error:.5f}"
    return [f"{r.bits_per_element:.2f}", *divergence, f"{r.top_token_agreement:.1%}", f"{r.perplexity_ratio:.4f}"]


def _plot(path: Path, title: str, results: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for preset, result in results.items():
        point = result.bits_per_element, max(result.kl, 1e-7)
        axes.errorbar(*point, result.kl_standard_error, fmt="o", capsize=3)
        axes.annotate(preset, point, xytext=(7, -3), textcoords="offset points")
    axes.set(xlabel="bits per element", ylabel="KL divergence (nats)", yscale="log", xmargin=0.15)
    axes.set_title(printable(title), parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
