"""Text to tokens and back, with the model's chat template."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jinja2.sandbox
import tokenizers

from jkv.errors import KVCacheError
from jkv.models import files

# Stands in for the user's text while the template renders.
_PLACEHOLDER = "\0jkv\0"


class Tokenizer:
    """A model's `tokenizer.json`, by hub name or folder. `stop_tokens` end a generation."""

    def __init__(self, model: files.Source) -> None:
        path = files.require(model, "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise KVCacheError(f"{path} is damaged: {error}", "model") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = files.read_json(files.find(model, "tokenizer_config.json"))
        self._special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token")
            if (token := config.get(name))
        }
        template: Any = config.get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        if not template and (template_file := files.find(model, "chat_template.jinja")):
            template = template_file.read_text("utf-8")
        self._template = template
        listed = files.read_json(files.find(model, "generation_config.json")).get("eos_token_id")
        stops = [*(listed if isinstance(listed, list) else [listed])]
        stops.append(self._tokenizer.token_to_id(self._special.get("eos_token") or ""))
        self.stop_tokens = frozenset(token for token in stops if token is not None)

    def encode(self, text: str) -> list[int]:
        """Plain text: a control token spelled out in it stays text."""
        return self._encode(text, control=False, framed=True)

    def chat(self, prompt: str) -> list[int]:
        """The prompt as a user's turn that awaits its answer; as plain text if there is no template."""
        if not self._template:
            return self.encode(prompt)
        if self._encode(prompt, control=True) == self._encode(prompt, control=False):
            return self._encode(self._render(prompt), control=True)
        before, _, after = self._render(_PLACEHOLDER).partition(_PLACEHOLDER)
        pieces = ((before, True), (prompt, False), (after, True))
        return [token for text, control in pieces for token in self._encode(text, control=control)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text piece by piece, holding back a character that is not yet whole."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in tokens:
            yield stream.step(self._tokenizer, token) or ""

    def _encode(self, text: str, *, control: bool, framed: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = not control
        try:
            return self._tokenizer.encode(text, add_special_tokens=framed).ids
        except TypeError:
            raise KVCacheError("the text must be a string of valid Unicode", "text") from None

    def _render(self, prompt: str) -> str:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return environment.from_string(self._template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                strftime_now=datetime.datetime.now().strftime,
                **self._special,
            )
        except jinja2.TemplateError as error:
            raise KVCacheError(f"the model's chat template failed: {error}", "model") from None
