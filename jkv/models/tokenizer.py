"""Text to tokens and back. Templates and special tokens are transformers' business; a user's text stays text."""

import copy
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from jkv.errors import KVCacheError, expect_type, integer
from jkv.models.files import TOKENIZER_FILES, ModelFiles, Source, refusing

Messages = Sequence[Mapping[str, str]]

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    """A model's tokenizer, as transformers loads it. No code from the model's files is ever run.

    Args:
        model: a hub name or a folder, with a `tokenizer.json`.

    Attributes:
        stop_tokens: the tokens that end a generation.
        has_chat_template: whether `chat` does more than `encode`.
    """

    def __init__(self, model: Source) -> None:
        import transformers

        files = ModelFiles(model, "tokenizer.json")
        # Left to fetch them itself, transformers takes a failed request for a file that does not exist.
        for name in TOKENIZER_FILES:
            files.find(name)
        settings = files.json("tokenizer_config.json")
        # Where the files name no class of its own, AutoTokenizer would guess one that overrides tokenizer.json.
        is_named = "tokenizer_class" in settings and "auto_map" not in settings
        loader = transformers.AutoTokenizer if is_named else transformers.PreTrainedTokenizerFast
        with refusing(f"the tokenizer of {model} is damaged"):
            self._library = loader.from_pretrained(
                model if files.revision else files.folder,  # transformers corrects some models by their hub name
                revision=files.revision or "main",
                local_files_only=True,
                trust_remote_code=False,
                mistral_format=False,
            )
            self._backend: tokenizers.Tokenizer = self._library.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._controls = {token: each.content for token, each in added.items() if each.special}
        self.has_chat_template = bool(self._library.chat_template)
        self.stop_tokens = frozenset({*_listed_stops(files), self._library.eos_token_id} - {None})

    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, framed as the model expects. A control token spelled out in it stays text."""
        return _encode(self._backend, text, control=False, framed=True).ids

    def chat(self, prompt: str | Messages) -> list[int]:
        """The tokens of a conversation that awaits its next answer.

        Args:
            prompt: a user's first turn, or a list of messages, each a dict with a `role` and a `content`.
                Where the model has no template, a first turn is plain text.
        """
        if isinstance(prompt, str) and not self.has_chat_template:
            return self.encode(prompt)
        return self._chat(_messages(prompt))

    def next_turn(self, prompt: str) -> list[int]:
        """The tokens that follow an answer of `generate`: its end, and a user's turn that awaits the next.

        It refuses a template that rewrites earlier turns, as Qwen3's drops their reasoning. There, take `chat` of the
        whole conversation, and trim the caches to the tokens that they share with it.
        """
        expect_type("prompt", prompt, str, "a string, which is the user's next turn")
        turns = (
            ("user", "Hello"),
            ("assistant", answer := f"<think>\n{_stem()}\n</think>\n\n{_stem()}"),
            ("user", prompt),
        )
        messages = [{"role": role, "content": text} for role, text in turns]
        cached, whole = ("".join(x.split()) for x in (self._render(messages[:1]) + answer, self._render(messages)))
        if not whole.startswith(cached):
            raise KVCacheError(
                "this model's chat template rewrites earlier turns, so a turn cannot just be appended; take chat() of "
                "the whole conversation, and trim the caches to the tokens that they share with it",
                "model",
            )
        return self._chat(_messages(messages), after=answer.rpartition("\n")[2])

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without the control tokens."""
        if not np.iterable(tokens):
            raise KVCacheError(f"tokens must be a list of integers, got {tokens!r:.80}", "tokens")
        return self._backend.decode([_token(token) for token in tokens])

    def stream(self, tokens: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Decodes tokens as they arrive, holding back what a later one could still change.

        Args:
            tokens: the tokens to decode.
            after: the tokens that they continue. Some tokenizers drop the space that begins a text.

        Returns:
            Pieces, some of them empty, that add up to `decode(tokens)`, or to what the tokens add to `decode(after)`.
        """
        # New tokens are decoded behind those of the last piece, which is all the context that a decoder uses.
        context, shown, held = list(after), self.decode(after), []
        for token in map(_token, tokens):
            if token in self._controls or (spelling := self._backend.id_to_token(token)) is None:
                yield ""
                continue
            held.append(token)
            piece = self.decode(context + held)[len(shown) :]
            # A character may be incomplete, and one bad byte spoils a whole run of byte tokens.
            if not piece or piece.endswith("\ufffd") or _BYTE_TOKEN.fullmatch(spelling):
                yield ""
                continue
            yield piece
            context, shown, held = held, self.decode(held), []
        if held:
            yield self.decode(context + held)[len(shown) :]

    def _render(self, messages: list[dict[str, str]], after: str | None = None) -> str:
        if not self.has_chat_template:
            raise KVCacheError("a conversation needs a chat template, and this model has none", "model")
        with refusing("the model's chat template failed"):
            text = str(self._library.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
            return text if after is None else text[text.index(after) + len(after) :]

    def _chat(self, messages: Messages, after: str | None = None) -> list[int]:
        """Of the text that follows `after`. Only the template's own control tokens count as such."""
        spelled: dict[str, tuple[int, str]] = {}

        def masked(text: str) -> str:
            text, masks = self._mask_controls(text, _stem())
            spelled.update(masks)
            return text

        text = self._render([{name: masked(x) for name, x in each.items()} for each in messages], after)
        if not spelled:
            return _encode(self._backend, text, control=True).ids
        text, controls = self._mask_controls(text, _stem())
        for mask, (_, spelling) in spelled.items():
            text = text.replace(mask, spelling)
        # The masks become ordinary added tokens, which cut the text just as the control tokens would.
        backend = copy.deepcopy(self._backend)
        backend.add_tokens([tokenizers.AddedToken(mask, normalized=False) for mask in controls])
        originals = {backend.token_to_id(mask): token for mask, (token, _) in controls.items()}
        return [originals.get(token, token) for token in _encode(backend, text, control=False).ids]

    def _mask_controls(self, text: str, stem: str) -> tuple[str, dict[str, tuple[int, str]]]:
        """The text with a mask in the place of each control token, and each mask's token and spelling."""
        encoding = _encode(self._backend, text, control=True)
        masks: dict[tuple[int, str], str] = {}
        pieces, done = [], 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets):
            # The token for unknown words is a control token too, but the text does not spell it.
            if token in self._controls and self._controls[token] in text[start:end]:
                pieces += [text[done:start], masks.setdefault((token, text[start:end]), f"{stem}{len(masks):08}")]
                done = end
        return "".join([*pieces, text[done:]]), {mask: control for control, mask in masks.items()}


def _stem() -> str:
    """Text that no message has."""
    return str(10**30 + secrets.randbits(96))


def _messages(prompt: Any) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
        expected = "a string, or a list of dicts of strings with a role and a content"
        raise KVCacheError(f"prompt must be {expected}, got {prompt!r:.80}", "prompt")
    return messages


def _is_message(x: Any) -> bool:
    return isinstance(x, Mapping) and {"role", "content"} <= x.keys() and all(isinstance(y, str) for y in x.values())


def _token(token: int) -> int:
    """Also takes a scalar of NumPy or JAX."""
    return integer("tokens", token.item() if getattr(token, "shape", None) == () else token)  # type: ignore[attr-defined]


def _encode(backend: tokenizers.Tokenizer, text: str, *, control: bool, framed: bool = False) -> tokenizers.Encoding:
    backend.encode_special_tokens = not control
    with refusing("the tokenizer cannot encode the text"):
        try:
            return backend.encode(text, add_special_tokens=framed)
        except TypeError:
            raise KVCacheError(f"the text must be a string of valid Unicode, got {text!r:.80}", "text") from None


def _listed_stops(files: ModelFiles) -> list[int]:
    """The end tokens of the generation config, or else of the model's config."""
    from transformers import GenerationConfig

    for name in ("generation_config.json", "config.json"):
        with refusing(f"the {name} of {files.source} is damaged"):
            listed = GenerationConfig.from_model_config(files.json(name)).eos_token_id
        if listed is not None:
            return [integer("eos_token_id", token, -1) for token in (listed if isinstance(listed, list) else [listed])]
    return []
