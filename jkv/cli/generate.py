"""Generate text from a model with a jkv cache."""

import argparse
import functools
import io
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jkv
from jkv.cache.trees import tree_of
from jkv.cli import common, prompt_cache
from jkv.cli.common import say, write_generated
from jkv.cli.fit import fitted_for, with_formats
from jkv.errors import KVCacheError, integer
from jkv.spec.format import DTYPES
from jkv.units import parse_count, size_text

if TYPE_CHECKING:
    from jkv.models import Decoder, Generation, Tokenizer
    from jkv.models.checkpoint import Checkpoint

_EXAMPLE = "What is the capital of France?"
_PROMPT_CHARACTERS = 2**24
_PIECE = 2**16  # characters
_FIT_CAPACITY = 2048
_CHAT_CAPACITY = 2048  # at first
_CAPACITY_STEP = 128  # so that prompts of similar lengths share their compiled programs


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default=_EXAMPLE, help=f"default: {_EXAMPLE}")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE", help="a prompt too long to type, in UTF-8")
    prompt.add_argument("--chat", action="store_true", help="answer each line of the input, on one cache that grows")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, in the place of the template's own")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--preset", choices=list(jkv.PRESETS), help="default: 4bit, or the prompt cache's")
    common.add_fit(formats, f"choose each layer's formats, within so many bits an element at {_FIT_CAPACITY} tokens")
    common.add_keep(parser, "run in fixed memory, by dropping all but so many tokens in each head")
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on a CPU, else bfloat16")
    count = common.argument(parse_count)
    parser.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 128, or 4 with --interpret")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0, help="sample from the likeliest tokens with this share")
    parser.add_argument("--seed", type=int, default=0)
    common.add_backend(parser)
    parser.add_argument("--no-calibration", action="store_true", help="keep the cache from calibrating itself")
    parser.add_argument("--prompt-cache", type=Path, metavar="FILE", help="skip the prefix that this file holds")
    parser.add_argument("--save-prompt-cache", type=Path, metavar="FILE", help="save the cache of the prompt")


def run(options: argparse.Namespace) -> None:
    from jkv import models
    from jkv.models.checkpoint import Checkpoint

    _check(options)
    text = common.read_text(options.prompt_file, _PROMPT_CHARACTERS + 1) if options.prompt_file else options.prompt
    _check_prompt(text)
    checkpoint, tokenizer = Checkpoint(options.model), models.Tokenizer(options.model)
    with common.execution_mode(options):
        if options.chat:
            _chat(options, checkpoint, tokenizer)
        else:
            _answer_once(options, checkpoint, tokenizer, text)


def _answer_once(options: argparse.Namespace, checkpoint: "Checkpoint", tokenizer: "Tokenizer", text: str) -> None:
    context = checkpoint.config.max_positions
    _refuse_if_far_too_long(tokenizer, text, context)
    prompt: Any = [*_opening(options), {"role": "user", "content": text}] if _opening(options) else text
    tokens = tokenizer.encode(text) if options.raw else tokenizer.chat(prompt)
    needed = _needed(options, len(tokens), context)
    if options.save_prompt_cache:
        # Not among the inputs: --prompt-cache, which this brings up to date.
        common.check_output(
            "--save-prompt-cache", options.save_prompt_cache, [options.prompt_file, *checkpoint.paths()]
        )
    model, capacity = checkpoint.load(options.dtype), min(needed + -needed % _CAPACITY_STEP, context)
    if options.prompt_cache:
        caches, done = prompt_cache.load(options, checkpoint, model, tokens, capacity)
    else:
        caches, done = _empty_caches(options, checkpoint, model, tokenizer, capacity), 0
    _describe(options, caches, capacity)
    if text is _EXAMPLE:
        say(f"prompt: {text} Give your own with --prompt, or --chat to read the input.")
    logits, caches = _prefill(model, tokens[done:], caches)
    if options.save_prompt_cache:
        prompt_cache.save(options, checkpoint.fingerprint, tokens, caches)
    after = tokens if options.raw or not tokenizer.has_chat_template else []
    _stream(tokenizer, _generate(options, model, tokenizer, logits, caches), after)


def _opening(options: argparse.Namespace) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _chat(options: argparse.Namespace, checkpoint: "Checkpoint", tokenizer: "Tokenizer") -> None:
    """The caches double whenever a turn needs more room, unless --keep fixes their size."""
    messages, held = _opening(options), list[int]()
    tokenizer.chat([*messages, {"role": "user", "content": _EXAMPLE}])  # so a model with no template does not load
    model, context = checkpoint.load(options.dtype), checkpoint.config.max_positions
    capacity = context if options.keep else min(_CHAT_CAPACITY, context)
    _describe(options, caches := _empty_caches(options, checkpoint, model, tokenizer, capacity), capacity)
    for turn, text in enumerate(_turns()):
        _check_prompt(text)
        _refuse_if_far_too_long(tokenizer, text, context)
        tokens = tokenizer.chat(messages := [*messages, {"role": "user", "content": text}])
        caches, shared = prompt_cache.rewound(caches, held, tokens)  # a template may rewrite earlier turns
        if (needed := _needed(options, len(tokens), context)) > capacity:
            capacity = min(1 << (needed - 1).bit_length(), context)
            caches = prompt_cache.resized(model, caches, capacity, prompt_cache.ROLLBACK)
        answer = _generate(options, model, tokenizer, *_prefill(model, tokens[shared:], caches), turn)
        said = _stream(tokenizer, answer, [])
        messages.append({"role": "assistant", "content": tokenizer.decode(said)})
        caches, held = answer.caches, tokens + said


def _turns() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := common.checked_text("the input", lambda: sys.stdin.readline(_PROMPT_CHARACTERS + 1))):
            return
        if line.strip():
            yield line.rstrip("\r\n") if len(line) <= _PROMPT_CHARACTERS else line


def _needed(options: argparse.Namespace, prompt_tokens: int, context: int) -> int:
    if (needed := prompt_tokens + options.max_new_tokens) > context:
        counts = f"{prompt_tokens} prompt tokens and {options.max_new_tokens} new ones"
        raise KVCacheError(f"{counts} exceed the model's context of {context}", "max_new_tokens")
    return needed


def _describe(options: argparse.Namespace, caches: list, capacity: int) -> None:
    plan, layers = jkv.plan(caches), list(tree_of(caches).caches.values())
    formats = layers[0].key_format if options.preset in list(jkv.PRESETS) else "fitted formats"
    size = f"{size_text(plan.total_bytes)} for {capacity} tokens"
    if not options.keep:
        size += f", {plan.total_bytes / plan.logical_bytes:.2f} of their logical size"
    elif all(isinstance(cache, jkv.KVCache) for cache in caches):
        size += "; every layer has a sliding window, so --keep drops nothing"
    else:
        size += f", of which it keeps {options.keep}"
    say(f"cache: {formats} on {layers[0].backend}, {size}")


def _prefill(model: "Decoder", tokens: list[int], caches: list) -> tuple[Any, list]:
    start = time.perf_counter()
    with common.progress_bar("prefill", len(tokens)) as bar:
        result = jkv.models.prefill(model, tokens, caches, progress=bar.update)
    say(f"prefill: {len(tokens)} tokens in {time.perf_counter() - start:.1f} s, compilation included")
    return result


def _generate(
    options: argparse.Namespace, model: "Decoder", tokenizer: "Tokenizer", logits: Any, caches: list, turn: int = 0
) -> "Generation":
    settings = {"temperature": options.temperature, "top_p": options.top_p, "stop_tokens": tokenizer.stop_tokens}
    seed = (options.seed + turn) % 2**32
    return jkv.models.generate(model, logits, caches, max_new_tokens=options.max_new_tokens, seed=seed, **settings)


def _check_prompt(text: str) -> None:
    if not text.strip() or len(text) > _PROMPT_CHARACTERS:
        raise KVCacheError(f"the prompt must have between 1 and {_PROMPT_CHARACTERS} characters", "prompt")


def _check(options: argparse.Namespace) -> None:
    """What can be refused before a model loads."""
    from jkv.models.dropping import LEAST_KEEP
    from jkv.models.generation import check_sampling

    check_sampling(options.temperature, options.top_p, options.seed)
    if options.top_p < 1 and not options.temperature:
        raise KVCacheError("--top-p needs a --temperature above 0", "top_p")
    common.check_device(options)
    if options.max_new_tokens is None:
        options.max_new_tokens = 4 if options.interpret else 128
    if (options.chat or _opening(options)) and options.raw:
        raise KVCacheError("--chat and --system need the chat template; leave out --raw", "raw")
    if (options.chat or options.keep) and (options.prompt_cache or options.save_prompt_cache):
        raise KVCacheError("a prompt cache holds one whole prompt, so it goes with neither --chat nor --keep", "prompt")
    if options.keep:
        integer("--keep", options.keep, LEAST_KEEP)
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
) -> list:
    rollback = prompt_cache.ROLLBACK if options.save_prompt_cache or options.chat else 0
    empty = functools.partial(model.init_caches, 1, capacity, rollback=rollback, backend=options.backend)
    if options.fit:
        context, dtype = min(_FIT_CAPACITY, checkpoint.config.max_positions), model.norm.weight.dtype.name
        return with_formats(
            fitted_for(model, tokenizer, checkpoint.fingerprint, options.fit, context, dtype), empty(keep=options.keep)
        )
    options.preset = options.preset or "4bit"
    return empty(options.preset, keep=options.keep, calibration=False if options.no_calibration else None)


def _stream(tokenizer: "Tokenizer", answer: "Generation", after: list[int]) -> list[int]:
    """Gives the tokens."""
    times, tokens = [], []

    def timed() -> Iterator[int]:
        for token in answer:
            times.append(time.perf_counter())
            tokens.append(token)
            yield token

    for piece in tokenizer.stream(timed(), after=after):
        write_generated(piece)
    print(flush=True)
    # The second token waits for the step to compile.
    speed = f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else "too few for tokens/s"
    say(f"decode: {len(times)} tokens, {speed}")
    if answer.finish_reason == "length":
        say("the answer was cut short by --max-new-tokens")
    return tokens
