"""Compare the presets' memory for a model, from its config.json alone."""

import argparse
import bisect
import collections

import jkv
from jkv import backends
from jkv.cli import common
from jkv.errors import MAX_LENGTH
from jkv.format import DTYPES
from jkv.units import parse_bytes, size_text, table_text


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, "a hub name, a folder or a config.json")
    common.add_presets(parser)
    parser.add_argument("--context", type=common.positive, default=8192, help="tokens a row, such as 32k (default: 8k)")
    parser.add_argument("--batch", type=common.positive, default=1, help="rows (default: 1)")
    parser.add_argument("--budget", type=common.argument(parse_bytes), help="memory, such as 16GiB or 500 MB")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="the logical dtype (default: bfloat16)")
    parser.add_argument("--backend", choices=["auto", *backends.BACKENDS], default="auto")


def run(options: argparse.Namespace) -> None:
    from jkv.models import cache_specs
    from jkv.models.files import read_config

    config = read_config(options.model)

    def plan(preset: str, context: int) -> jkv.MemoryPlan:
        specs = [spec.with_preset(preset, options.dtype) for spec in cache_specs(config, context)]
        return jkv.plan(specs, options.batch, backend=options.backend)

    def longest(preset: str) -> str:
        # Past every window, only the global layers grow. Short of that, the windows shrink too.
        tokens = plan(preset, MAX_LENGTH).max_tokens(options.budget)
        if tokens < windows:
            tokens = bisect.bisect(range(1, windows + 1), options.budget, key=lambda n: plan(preset, n).total_bytes)
        return "any" if tokens == MAX_LENGTH else f"{tokens:,}"

    retentions = (spec.retention for spec in cache_specs(config, MAX_LENGTH))
    windows = max((each.span for each in retentions if not isinstance(each, jkv.Full)), default=0)
    rows = [
        ["preset", "total", "bytes", "of logical"] + ["fits", "most tokens", "most rows"] * (options.budget is not None)
    ]
    for preset in common.presets(options):
        own = plan(preset, options.context)
        rows.append(
            [preset, size_text(own.total_bytes), f"{own.total_bytes:,}", f"{own.total_bytes / own.logical_bytes:.3f}"]
        )
        if options.budget is not None:
            fits = "yes" if own.total_bytes <= options.budget else "no"
            rows[-1] += [fits, longest(preset), f"{own.max_rows(options.budget):,}"]
    for spec, count in collections.Counter(cache_specs(config, options.context)).items():
        print(f"{count} layers: {spec.retention}, {spec.num_kv_heads} KV heads of dim {spec.head_dim}")
    budget = "" if options.budget is None else f", budget {size_text(options.budget)}"
    print(f"batch {options.batch}, context {options.context}, {options.dtype}{budget}\n\n{table_text(rows)}")
