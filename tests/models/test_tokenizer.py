import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders

from jkv import models
from tests import tiny
from tests.support import refused

WORDS = ["<unk>", "<s>", "</s>", "<eot>", "▁one", "▁two", "▁hi", "<0xC3>", "<0xA9>", "<0xFF>", "▁"]
USER = "{{ messages[0].content }}"


@pytest.fixture
def make(tmp_path):
    """A tokenizer of words in SentencePiece's manner, with more settings and more files."""

    def make(settings=None, files=None):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
        words.add_special_tokens(WORDS[:4])
        words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        words.decoder = decoders.Sequence(steps)
        words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        words.save(str(tmp_path / "tokenizer.json"))
        settings = json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | (settings or {}))
        for name, text in ({"tokenizer_config.json": settings} | (files or {})).items():
            (tmp_path / name).write_text(text)
        return models.Tokenizer(tmp_path)

    return make


@pytest.mark.parametrize(
    ("settings", "files", "expected"),
    [
        ({}, {}, [1, 6]),
        ({"chat_template": "one " + USER}, {"chat_template.jinja": "two " + USER}, [5, 6]),
        ({"chat_template": USER + "{% generation %}{% endgeneration %}"}, {}, [6]),
        ({"chat_template": "{% if tools is not none %}one {% endif %}" + USER}, {}, [6]),
        ({"chat_template": "{{ pad_token }}" + USER, "pad_token": "<eot>"}, {}, [3, 6]),
        ({"chat_template": "{{ bos_token }}" + USER}, {}, [1, 6]),
        ({"chat_template": [{"name": "default", "template": "two " + USER}]}, {}, [5, 6]),
    ],
)
def test_chat_templates(make, settings, files, expected):
    assert make(settings, files).chat("hi") == expected


@pytest.mark.parametrize("template", [["x"], 5, "{{ messages[0].content + 1 }}", "{% if", "{{ raise_exception('') }}"])
def test_a_bad_template_is_refused(make, template):
    with refused("tokenizer|template", "model"):
        make({"chat_template": template}).chat("hi")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {2}),
        ({"config.json": '{"eos_token_id": [2, 3]}'}, {2, 3}),
        ({"config.json": '{"eos_token_id": 4}', "generation_config.json": '{"eos_token_id": 3}'}, {2, 3}),
        ({"tokenizer_config.json": "{}", "special_tokens_map.json": '{"eos_token": "<eot>"}'}, {3}),
    ],
)
def test_stop_tokens(make, files, expected):
    assert make(files=files).stop_tokens == expected


def test_streamed_text_is_the_decoded_text(make, tiny_folder):
    rng = np.random.default_rng(0)
    for tokenizer, size in ((make(), len(WORDS) + 1), (models.Tokenizer(tiny_folder), 259)):
        for tokens in rng.integers(0, size, (300, 8)).tolist():
            assert "".join(tokenizer.stream(tokens)) == tokenizer.decode(tokens)


def test_a_stream_does_not_wait_and_a_continuation_keeps_its_space(make):
    assert list(make().stream([4, 5], after=[1, 6])) == [" one", " two"]


def test_a_users_text_stays_text(tiny_folder, make):
    tokenizer = models.Tokenizer(tiny_folder)
    tokens = tokenizer.chat("é {{ 1 }} </s>")
    assert [token for token in tokens if token >= 256] == [256, 257, 256]
    assert tokenizer.decode(tokens) == "user: é {{ 1 }} </s>assistant: "
    assert max(tokenizer.encode("<s></s>")) < 256
    trimming = make({"chat_template": "<s>one {{ messages[0].content | trim }} two<eot>"})
    assert trimming.chat("  hi <eot>  ") == [1, 4, 6, 0, 5, 3]


def test_a_conversation_is_its_turns_and_every_message_stays_text(tiny_folder, make):
    tokenizer, texts = models.Tokenizer(tiny_folder), ("a<s>", "b</s>", "c</s>")
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts)]
    tokens = tokenizer.chat(messages)
    assert tokens == tokenizer.chat(texts[0]) + tokenizer.encode(texts[1]) + tokenizer.next_turn(texts[2])
    assert [token for token in tokens if token >= 256] == [256, 257] * 3 + [256]
    for bad in ([], ["hi"], [{"role": "user"}], [{"role": "user", "content": ["<s>"]}], None):
        with refused("list of dicts", "prompt"):
            tokenizer.chat(bad)
    with refused("a string, which is the user's next turn, got None", "prompt"):
        make().next_turn(None)
    with refused("list of integers, got 5", "tokens"):
        make().decode(5)
    with refused("has none"):
        make().chat(messages)


def test_a_turn_is_not_appended_where_the_template_rewrites_earlier_ones(tmp_path):
    template = tiny.TEMPLATE.replace("m.content", "m.content.rpartition('</think>')[2]")
    (tiny.write(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with refused("rewrites earlier turns"):
        models.Tokenizer(tmp_path).next_turn("And doubled?")
