"""The contract in float64 NumPy, one token at a time, sharing no logic with jkv.

Only the codec is borrowed, through `jkv.roundtrip`; encodings/test_codecs.py checks that on its own.
"""

import copy
import dataclasses
import functools
import hashlib

import jax
import numpy as np

import jkv


def indices(x, valid, b):
    return [i for i in range(x.shape[1]) if valid is None or valid[b][i]]


def softmax_attention(q, keys, values, scale=None, softcap=None, sinks=None):
    group = len(q) // keys.shape[1]
    scores = np.einsum("hd,thd->ht", q, keys.repeat(group, 1)) * (scale or q.shape[1] ** -0.5)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    lse = np.logaddexp(np.logaddexp.reduce(scores, 1), nothing(sinks=sinks)[1])
    return np.einsum("ht,thd->hd", np.exp(scores - lse[:, None]), values.repeat(group, 1)), lse


def nothing(sinks=None, **_):
    return 0, -np.inf if sinks is None else np.asarray(sinks)


def documented_rotation(dim):
    power = dim & -dim
    odd, i = dim // power, np.arange(power)
    hadamard = (-1.0) ** np.bitwise_count(i[:, None] & i) / power**0.5
    signs = 1 - 2.0 * (np.frombuffer(hashlib.shake_128(b"jkv").digest(dim), np.uint8) & 1)
    return signs[:, None] * np.kron(hadamard, 2 / odd - np.eye(odd))


def in_bfloat16(x):
    return x.astype(jax.numpy.bfloat16).astype(np.float64)


def run_mean(keys):
    """Of calibrated keys `[tokens, heads, dim]`. It is rounded in the rotated basis."""
    mean, rotation = keys.mean(0), documented_rotation(keys.shape[-1])
    with np.errstate(all="ignore"):
        kept = np.maximum(1 - 2 * keys.var(0) / len(keys) / mean**2, 0) if len(keys) > 1 else abs(mean) > 6
        return in_bfloat16(np.where((abs(mean) < 1e15) & (kept > 0), mean * kept, 0) @ rotation) @ rotation.T


def hint_weight(queries):
    """For one head's calibrated queries, the newest first."""
    gram = queries @ queries.T / queries.shape[1]
    rest = 1.025 - np.linalg.norm(gram) / gram.trace() if queries[1:].any() else 0.5
    return np.sqrt(0.5 / (rest * gram.trace()))


@functools.partial(jax.jit, static_argnums=1)
def roundtrip_each(x, format, calibrations):
    return jax.vmap(lambda x, own: jkv.roundtrip(x, format, calibration=own))(x, calibrations)


@dataclasses.dataclass
class Row:
    tokens: list = dataclasses.field(default_factory=list)  # (key, value, decoded key, decoded value, query)
    means: dict = dataclasses.field(default_factory=dict)  # by run
    exact_from: int = 0


class Model:
    def __init__(self, spec, batch_size, calibration=None, page_size=0, takes_hints=True):
        self.spec, self.exact, self.rows = spec, spec.exact or jkv.Exact(0, 0), [Row() for _ in range(batch_size)]
        span = spec.retention.span + spec.rollback * (type(spec.retention) is not jkv.Full)
        self.learns = (
            calibration is not False and type(spec.key_format.encoding) is jkv.RotatedInt and page_size % 128 == 0
        )
        self.sample_size, self.hints = (min(most, self.exact.recent, span) for most in (8, 4))
        self.takes_hints = takes_hints  # a KV head whose queries lie on several devices does not
        self.given = np.zeros((6, spec.num_kv_heads, spec.head_dim))  # a mean, a scale, a mean query and three axes
        given = jax.tree.leaves(calibration) if calibration else [0 * self.given[0], 1 + self.given[0]]
        self.given[: len(given)] = given
        size = (spec.value_dim or spec.head_dim) if spec.latent else spec.head_dim
        self.pieces = [slice(size), slice(size, None)][: 1 + (size < spec.head_dim)]

    @property
    def lengths(self):
        return [len(row.tokens) for row in self.rows]

    def sees(self, p, t):
        match self.spec.retention:
            case jkv.Window(size=size, keep=keep):
                return p - t < size or t < keep
            case jkv.Chunked(size=size):
                return t // size == p // size
        return True

    def view(self, tokens, p, exact_from):
        """What a query sees of some positions with their tokens."""
        exact, seen = self.spec.exact, [(t, token) for t, token in tokens if t > p or self.sees(p, t)]
        pairs = [
            token[:2] if exact and (t < exact.first or (p - t < exact.recent and t >= exact_from)) else token[2:4]
            for t, token in seen
        ]
        return np.array([k for k, _ in pairs]), np.array([v for _, v in pairs]), [t for t, _ in seen]

    def update(self, k, v=None, valid=None):
        self.rows = self.written(None, k, v, valid)

    def written(self, q, k, v, valid):
        """The rows as they would be with their valid tokens."""
        spec, rows = self.spec, []
        k = np.asarray(k).astype(spec.key_format.dtype)
        v = k[..., : spec.value_dim] if spec.latent else np.asarray(v).astype(spec.value_format.dtype)
        q = in_bfloat16(np.zeros(k.shape) if q is None or not self.takes_hints else np.asarray(q)).reshape(
            *k.shape[:3], -1, k.shape[3]
        )
        for b, old in enumerate(self.rows):
            row, start = Row(list(old.tokens), dict(old.means), old.exact_from), len(old.tokens)
            for t, i in enumerate(indices(k, valid, b), start):  # the heads of a group take turns
                row.tokens.append([*map(np.float64, (k[b, i], v[b, i])), None, None, q[b, i, :, t % q.shape[3]]])
            start = self.learn(row, start) if self.learns else start
            row.tokens[start:] = self.encoded(row, start)
            if spec.exact:
                row.exact_from = max(row.exact_from, len(row.tokens) - spec.exact.recent - spec.rollback)
            rows.append(row)
        return rows

    def learn(self, row, start):
        """Gives the first token that must be encoded."""
        size, end = self.sample_size, len(row.tokens)
        if size > 2 and row.exact_from <= start // 128 * 128 and start < start // 128 * 128 + size <= end:
            start -= start % 128
        for first in range(start + -start % 128, end, 128):
            sample = range(max(first, 1), first + size) if size > 2 and first + size <= end else [first]
            keys = (np.array([row.tokens[t][0] for t in sample]) - self.given[0]) / self.given[1]
            row.means[first // 128] = np.concatenate([run_mean(keys[..., piece]) for piece in self.pieces], -1)
        return start

    def calibration(self, row, t, piece):
        """That with which `roundtrip` encodes a piece of a key as the cache does."""
        own = self.given[..., piece].copy()
        if not self.learns:
            return own
        own[0] += row.means[t // 128][:, piece] * own[1]
        queries = np.zeros_like(own[2:])
        for age in range(min(max(self.hints, 1), t % 128 + 1, t + 1 - row.exact_from)):
            queries[age] = np.where(np.isfinite(q := row.tokens[t - age][4][:, piece]).all(1, keepdims=True), q, 0)
        for head in np.flatnonzero(queries[0].any(1)):
            own[2:, head] = queries[:, head] * hint_weight(queries[:, head] * own[1, head])
        return own

    def encoded(self, row, start):
        """The tokens from there on, with what their codes give. They are padded, so that few shapes are compiled."""
        spec, slots = self.spec, range(start, len(row.tokens))
        if not slots:
            return []

        def decoded(side, format, piece=None):
            results = []
            for some in np.resize(slots, (-(-len(slots) // 32), 32)):
                x, own = np.float32([row.tokens[t][side][:, piece or slice(None)] for t in some]), None
                if piece and format.encoding.rotated:
                    mean, scale, query, *axes = np.float32([self.calibration(row, t, piece) for t in some]).swapaxes(
                        0, 1
                    )
                    own = jkv.Calibration(mean, scale, query, tuple(axes))
                results.append(roundtrip_each(x, format, own))
            return np.concatenate(results).astype(np.float64)

        pieces = [decoded(0, spec.key_format, piece) for piece in self.pieces]
        pairs = zip(np.concatenate(pieces, -1), pieces[0] if spec.latent else decoded(1, spec.value_format))
        return [[*token[:2], *pair, token[4]] for token, pair in zip(row.tokens[start:], pairs)]

    def attend(self, q, k=None, v=None, valid=None, *, mask=None, depths=None, causal=True, write=True, **options):
        """Gives the output, and leaves the log of each softmax's denominator in `self.lse`."""
        q, rows = np.asarray(q).astype(np.float64), self.rows
        after = rows if k is None else self.written(q, k, v, valid)
        out = np.zeros((*q.shape[:3], self.spec.value_dim or self.spec.head_dim))
        self.lse = np.full(q.shape[:3], -np.inf)
        for b, row in enumerate(rows):
            asked, length = indices(q, valid, b), len(row.tokens)
            stored, own = after[b].tokens[:length], after[b].tokens[length:]
            if k is None:
                places = range(length - len(asked), length) if causal else [length - 1] * len(asked)
            else:
                places = [length + (n if depths is None else depths[b % len(depths)][i]) for n, i in enumerate(asked)]
            for p, i in zip(places, asked):
                tokens = [(t, token) for t, token in enumerate(stored[: max(p + 1, 0)])]
                for j, t, token in zip(asked, places, own):
                    if mask[b % len(mask)][i][j] if mask is not None else j <= i or not causal:
                        tokens.append((t, token))
                keys, values, seen = self.view(tokens, p, row.exact_from)
                out[b, i], self.lse[b, i] = (
                    softmax_attention(q[b, i], keys, values, **options) if seen else nothing(**options)
                )
        self.rows = after if write else rows
        return out

    def read(self, b):
        row = self.rows[b]
        return self.view(enumerate(row.tokens), len(row.tokens) - 1, row.exact_from)

    def trim(self, n):
        for row, count in zip(self.rows, np.broadcast_to(n, len(self.rows))):
            del row.tokens[len(row.tokens) - count :]
            row.exact_from = min(row.exact_from, len(row.tokens))

    def take(self, rows):
        self.rows = [copy.deepcopy(self.rows[b]) for b in rows]

    def reset(self, mask):
        self.rows = [Row() if emptied else row for row, emptied in zip(self.rows, mask)]
