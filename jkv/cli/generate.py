"""Generate text from a model with a jkv cache."""

import argparse
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jkv
from jkv.cli import common, paths, prompt_cache
from jkv.cli.fitted import fitted_for
from jkv.cli.terminal import say, write_generated
from jkv.errors import KVCacheError
from jkv.spec.format import DTYPES
from jkv.units import parse_count, size_text

if TYPE_CHECKING:
    from jkv.models import Decoder, Tokenizer
    from jkv.models.checkpoint import Checkpoint

_PROMPT_CHARACTERS = 2**24
_PIECE = 2**16  # characters
_FIT_CAPACITY = 2048
_CAPACITY_STEP = 128  # so that prompts of similar lengths share their compiled programs


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="What is the capital of France?")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE", help="a prompt too long to type, in UTF-8")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--preset", choices=list(jkv.PRESETS), help="default: 4bit, or the prompt cache's")
    common.add_fit(formats, f"choose each layer's formats, within so many bits an element at {_FIT_CAPACITY} tokens")
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on a CPU, else bfloat16")
    count = common.argument(parse_count)
    parser.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 128, or 4 with --interpret")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, default=0)
    common.add_backend(parser)
    parser.add_argument("--no-calibration", action="store_true", help="keep the cache from calibrating itself")
    parser.add_argument("--prompt-cache", type=Path, metavar="FILE", help="skip the prefix that this file holds")
    parser.add_argument("--save-prompt-cache", type=Path, metavar="FILE", help="save the cache of the prompt")


def run(options: argparse.Namespace) -> None:
    from jkv import models
    from jkv.models.checkpoint import Checkpoint

    _check(options)
    new_tokens = (4 if options.interpret else 128) if options.max_new_tokens is None else options.max_new_tokens
    text = paths.read_text(options.prompt_file, _PROMPT_CHARACTERS + 1) if options.prompt_file else options.prompt
    if not text.strip() or len(text) > _PROMPT_CHARACTERS:
        raise KVCacheError(f"the prompt must have between 1 and {_PROMPT_CHARACTERS} characters", "prompt")
    checkpoint, tokenizer = Checkpoint(options.model), models.Tokenizer(options.model)
    context = checkpoint.config.max_positions
    _refuse_if_far_too_long(tokenizer, text, context)
    tokens = tokenizer.encode(text) if options.raw else tokenizer.chat(text)
    if (needed := len(tokens) + new_tokens) > context:
        counts = f"{len(tokens)} prompt tokens and {new_tokens} new ones"
        raise KVCacheError(f"{counts} exceed the model's context of {context}", "max_new_tokens")
    if options.save_prompt_cache:
        # Not among the inputs: --prompt-cache, which this brings up to date.
        paths.check_output("--save-prompt-cache", options.save_prompt_cache, [options.prompt_file, *checkpoint.paths()])
    model, capacity = checkpoint.load(options.dtype), min(needed + -needed % _CAPACITY_STEP, context)

    with common.execution_mode(options):
        if options.prompt_cache:
            caches, done = prompt_cache.load(options, checkpoint, model, tokens, capacity)
        else:
            caches, done = _empty_caches(options, checkpoint, model, tokenizer, capacity), 0
        plan = jkv.plan(caches)
        formats = caches[0].key_format if options.preset in list(jkv.PRESETS) else "fitted formats"
        say(
            f"cache: {formats} on {caches[0].backend}, {size_text(plan.total_bytes)} for "
            f"{capacity} tokens, {plan.total_bytes / plan.logical_bytes:.2f} of their logical size"
        )
        start = time.perf_counter()
        with common.progress_bar("prefill", len(tokens) - done) as bar:
            logits, caches = models.prefill(model, tokens[done:], caches, progress=bar.update)
        say(f"prefill: {len(tokens) - done} tokens in {time.perf_counter() - start:.1f} s, compilation included")
        if options.save_prompt_cache:
            prompt_cache.save(options, checkpoint.fingerprint, tokens, caches)
        settings = {"temperature": options.temperature, "seed": options.seed, "stop_tokens": tokenizer.stop_tokens}
        generated = models.generate(model, logits, caches, max_new_tokens=new_tokens, **settings)
        _stream(tokenizer, generated, after=tokens if options.raw or not tokenizer.has_chat_template else [])


def _check(options: argparse.Namespace) -> None:
    """What can be refused before a model loads."""
    from jkv.models.generation import check_sampling

    check_sampling(options.temperature, options.seed)
    common.check_device(options)
    if options.fit:
        if options.no_calibration:
            raise KVCacheError("--fit always calibrates; leave out --no-calibration", "fit")
        options.preset = f"fit {options.fit!r}"  # as a prompt cache records it
    if options.prompt_cache:
        options.prompt_cache.stat()


def _refuse_if_far_too_long(tokenizer: "Tokenizer", text: str, context: int) -> None:
    """Tokenizing takes hundreds of bytes a character, so a long text is first counted in pieces."""
    count = 0
    for end in range(_PIECE, len(text), _PIECE):
        count += len(tokenizer.encode(text[end - _PIECE : end]))
        if count > 2 * context:  # far beyond the few tokens that each cut adds
            raise KVCacheError(
                f"the prompt exceeds the model's context of {context} tokens: "
                f"the first {end} of its {len(text)} characters alone make {count}",
                "prompt",
            )


def _empty_caches(
    options: argparse.Namespace, checkpoint: "Checkpoint", model: "Decoder", tokenizer: "Tokenizer", capacity: int
) -> list[jkv.KVCache]:
    rollback = prompt_cache.ROLLBACK if options.save_prompt_cache else 0
    empty = functools.partial(model.init_caches, 1, capacity, rollback=rollback, backend=options.backend)
    if options.fit:
        context, dtype = min(_FIT_CAPACITY, checkpoint.config.max_positions), model.norm.weight.dtype.name
        return fitted_for(model, tokenizer, checkpoint.fingerprint, options.fit, context, dtype).apply(empty())
    options.preset = options.preset or "4bit"
    return empty(options.preset, calibration=False if options.no_calibration else None)


def _stream(tokenizer: "Tokenizer", tokens: Iterator[int], after: list[int]) -> None:
    times = []

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    for piece in tokenizer.stream(timed(), after=after):
        write_generated(piece)
    print(flush=True)
    # The second token waits for the step to compile.
    speed = f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else "too few for tokens/s"
    say(f"decode: {len(times)} tokens, {speed}")
