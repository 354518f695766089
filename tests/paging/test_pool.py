import collections
import pickle
import random

import pytest

import jkv
from tests.support import make_spec, refused

PROMPT = list(range(30))


def serve(pool, name, tokens, **options):
    found = pool.open(name, tokens, **options)
    pool.reserve(name, len(tokens) - found)
    pool.advance(name, tokens[found:])
    return found


def test_prefixes_are_reused_within_a_namespace_short_of_the_exact_tokens():
    pool = jkv.PagePool(40, 4, spec=make_spec(jkv.Full(64), exact=jkv.Exact(1, 5), rollback=2))
    assert serve(pool, "first", PROMPT) == 0
    assert pool.match(PROMPT) == 20 and pool.match(PROMPT + PROMPT) == 28 and pool.match([9, *PROMPT[1:]]) == 0
    assert serve(pool, "tenant", PROMPT, namespace="other") == 0
    assert serve(pool, "second", PROMPT, most=9) == 8
    first, second = pool.table(["first", "second"], 8)
    assert (first == second).tolist() == [True] * 2 + [False] * 6


def test_the_least_recently_used_prefix_goes_first():
    pool, texts = jkv.PagePool(3, 2, spec=make_spec(jkv.Full(8))), [[n, n] for n in range(4)]
    for text in (texts[0], texts[1], texts[2]):
        serve(pool, "r", text)
        pool.close("r")
    pool.open("r", [*texts[0], 9])
    pool.close("r")
    serve(pool, "r", texts[3])
    assert [pool.match([*text, 9]) for text in texts] == [2, 0, 2, 2]


def test_a_window_gives_back_the_pages_behind_it():
    pool = jkv.PagePool(4, 4, spec=make_spec(jkv.Window(6, keep=1), rollback=1))
    pool.open("r")
    for token in range(100):
        pool.reserve("r", 1)
        pool.advance("r", [token])
    assert (pool.table(["r"], 25)[0] >= 0).nonzero()[0].tolist() == [0, 23, 24]
    with refused("window has left"):
        pool.trim("r", 2)


def test_misuse_is_refused():
    pool = jkv.PagePool(2, 4)
    pool.open("r")
    for call, message in (
        (lambda: pool.open("r"), "not in use"),
        (lambda: pool.close("other"), "no request"),
        (lambda: pool.advance("r", [1]), "not reserved"),
        (lambda: pool.reserve("r", 9), "3 needed, 2 of 2 free"),
        (lambda: pool.open("s", [0.5]), "integers"),
    ):
        with refused(message):
            call()


@pytest.mark.parametrize("retention", [jkv.Full(99), jkv.Window(5, keep=1), jkv.Chunked(4)], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_no_page_is_leaked_freed_twice_or_written_while_shared(retention, seed):
    """Plays the device too: each slot remembers the whole text up to its token."""
    rng, size = random.Random(seed), 3
    pool, texts = jkv.PagePool(14, size, spec=make_spec(retention, rollback=2)), {}
    memory, outcomes = [[None] * size for _ in range(14)], collections.Counter()
    for name in range(1500):
        own, action = rng.choice([*texts, None]), rng.choice(["write"] * 4 + ["fork", "trim", "close", "close"])
        before = pickle.dumps(pool)
        try:
            if own is None:
                prompt, namespace = rng.choices([0, 1], [9, 1], k=rng.randrange(12)), rng.choice("ab")
                texts[name] = [namespace, *prompt[: pool.open(name, prompt, namespace=namespace)]]
                outcomes["hit"] += len(texts[name]) > 1
            elif action == "write":
                tokens, start = rng.choices([0, 1], [9, 1], k=rng.randrange(1, 6)), len(texts[own]) - 1
                source = pool.table([own], 99)[0, start // size]
                if (target := pool.reserve(own, len(tokens))) >= 0:
                    memory[target] = list(memory[source])
                    outcomes["copy"] += 1
                table, row = pool.table(list(texts), 99), pool.table([own], 99)[0]
                for t, token in enumerate(tokens, start):
                    assert (table == row[t // size]).sum() == 1
                    texts[own].append(token)
                    memory[row[t // size]][t % size] = list(texts[own])
                pool.advance(own, tokens)
            elif action == "fork":
                pool.fork(own, name)
                texts[name] = list(texts[own])
            elif action == "trim":
                pool.trim(own, n := rng.randrange(min(5, len(texts[own]))))
                del texts[own][len(texts[own]) - n :]
            else:
                pool.close(own)
                del texts[own]
        except jkv.KVCacheError as error:
            assert pickle.dumps(pool) == before
            outcomes[error.field] += 1
        table = pool.table(list(texts), 99)
        assert pool.free_pages == 14 - len(set(table[table >= 0]))
        for row, text in zip(table, texts.values()):
            for t in range(len(text) - 1):
                if t < retention.keep or t >= retention.first_visible(len(text) - 2):
                    assert row[t // size] >= 0 and memory[row[t // size]][t % size] == text[: t + 2]
    assert outcomes["hit"] and outcomes["copy"] and outcomes["num_pages"]


def test_a_page_that_is_written_again_is_no_longer_its_old_prefix():
    pool = jkv.PagePool(4, 4, spec=make_spec(jkv.Full(16)))
    serve(pool, "r", [1, 2, 3, 4])
    pool.trim("r", 2)
    pool.reserve("r", 1)
    pool.advance("r", [9])
    assert pool.match([1, 2, 3, 4, 5]) == 0


@pytest.mark.parametrize("pages", [16, 15, 4])
def test_a_window_needs_only_the_pages_that_the_next_query_sees(pages):
    pool, text = jkv.PagePool(pages, 128, spec=make_spec(jkv.Window(256))), list(range(2048))
    pool.open("turn")
    for start in range(0, 2048, 128):
        pool.reserve("turn", 128)
        pool.advance("turn", text[start : start + 128])
    pool.close("turn")
    assert pool.open("next", text + [7] * 50) == 2048
    assert (pool.table(["next"], 16)[0] >= 0).nonzero()[0].tolist() == [14, 15]
    assert pool.match(text[:300]) == (256 if pages == 16 else 0)


def test_pages_that_an_insert_left_out_are_no_prefix():
    pool = jkv.PagePool(16, 4, spec=make_spec(jkv.Window(8)))
    pool.open("r")
    pool.reserve("r", 30)
    pool.advance("r", PROMPT, inserted=True)
    assert pool.match(PROMPT[:13]) == pool.match(PROMPT) == 0
    pool.reserve("r", 2)
    pool.advance("r", [0, 0])
    assert pool.match([*PROMPT, 0, 0, 0]) == 32
