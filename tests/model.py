"""The contract in float64 NumPy, one token at a time, sharing no logic with jkv.

Only the codec is borrowed, through `jkv.roundtrip`; encodings/test_codecs.py checks that on its own.
"""

import copy
import dataclasses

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


@dataclasses.dataclass
class Row:
    tokens: list = dataclasses.field(default_factory=list)  # (key, value, decoded key, decoded value)
    exact_from: int = 0


class Model:
    def __init__(self, spec, batch_size, calibration=None):
        self.spec, self.calibration = spec, calibration
        self.rows = [Row() for _ in range(batch_size)]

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
            token[:2] if exact and (t < exact.first or (p - t < exact.recent and t >= exact_from)) else token[2:]
            for t, token in seen
        ]
        return np.array([k for k, _ in pairs]), np.array([v for _, v in pairs]), [t for t, _ in seen]

    def update(self, k, v=None, valid=None):
        for row, tokens in zip(self.rows, self.encoded(k, v, valid)):
            row.tokens += tokens
            if self.spec.exact:
                row.exact_from = max(row.exact_from, len(row.tokens) - self.spec.exact.recent - self.spec.rollback)

    def encoded(self, k, v, valid):
        """Each row's valid tokens."""
        spec, k = self.spec, np.asarray(k).astype(self.spec.key_format.dtype)
        if spec.latent:
            size = spec.value_dim or spec.head_dim
            pieces = [self.decoded_keys(k, piece) for piece in (slice(size), slice(size, None)) if k[..., piece].size]
            arrays = k, k[..., :size], np.concatenate(pieces, -1), pieces[0]
        else:
            v = np.asarray(v).astype(spec.value_format.dtype)
            arrays = k, v, self.decoded_keys(k, slice(None)), jkv.roundtrip(v, spec.value_format)
        arrays = [np.asarray(x).astype(np.float64) for x in arrays]
        return [[[x[b, i] for x in arrays] for i in indices(k, valid, b)] for b in range(len(k))]

    def decoded_keys(self, k, piece):
        calibration = jax.tree.map(lambda x: x[:, piece], self.calibration)
        return jkv.roundtrip(k[..., piece], self.spec.key_format, calibration=calibration)

    def attend(self, q, k=None, v=None, valid=None, *, mask=None, depths=None, causal=True, write=True, **options):
        """Gives the output, and leaves the log of each softmax's denominator in `self.lse`."""
        q, own = np.asarray(q).astype(np.float64), None if k is None else self.encoded(k, v, valid)
        out = np.zeros((*q.shape[:3], self.spec.value_dim or self.spec.head_dim))
        self.lse = np.full(q.shape[:3], -np.inf)
        for b, row in enumerate(self.rows):
            asked, length = indices(q, valid, b), len(row.tokens)
            if own is None:
                places = range(length - len(asked), length) if causal else [length - 1] * len(asked)
            else:
                places = [length + (n if depths is None else depths[b % len(depths)][i]) for n, i in enumerate(asked)]
            for p, i in zip(places, asked):
                tokens = [(t, token) for t, token in enumerate(row.tokens[: max(p + 1, 0)])]
                for j, t, token in zip(asked, places, own[b] if own else ()):
                    if mask[b % len(mask)][i][j] if mask is not None else j <= i or not causal:
                        tokens.append((t, token))
                keys, values, seen = self.view(tokens, p, row.exact_from)
                out[b, i], self.lse[b, i] = (
                    softmax_attention(q[b, i], keys, values, **options) if seen else nothing(**options)
                )
        if own is not None and write:
            self.update(k, v, valid)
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
