"""Starts sglang-jax's HTTP server with a jkv cache. All other flags are the engine's own."""

import argparse
import sys

import jkv


def main() -> None:
    parser = argparse.ArgumentParser("python -m jkv.sglang", description=__doc__, add_help=False, allow_abbrev=False)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--preset", choices=list(jkv.PRESETS), default="4bit", help="default: 4bit")
    formats.add_argument("--fitted", metavar="FILE", help="the output of jkv fit")
    options, sys.argv[1:] = parser.parse_known_args()
    if {"-h", "--help"} & {*sys.argv}:
        parser.print_help()
    try:
        jkv.sglang.install(options.preset, fitted=options.fitted)
        from sgl_jax import launch_server

        launch_server.main()
    except (jkv.KVCacheError, OSError) as error:
        parser.exit(1, f"jkv.sglang: error: {error}\n")


if __name__ == "__main__":
    main()
