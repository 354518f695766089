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


def geometric_mean(x):
    return np.exp(np.log(x[x > 0]).mean()) if x.any() else 1.0


def learn_from_one(key, queries):
    """For one head: a mean, a scale, a mean query and three axes. The queries are scaled."""
    squares = np.square(queries).mean(0)
    size = (squares.sum() or np.mean(key**2)) * np.mean(key**2)
    trust, scale = size / (size + 64), (squares / geometric_mean(squares) + 1) ** -0.5
    return key * trust, (scale / geometric_mean(scale)) ** trust, *np.zeros((4, len(key)))


def learn_from_many(keys, values, queries):
    def deviation(x):
        return np.maximum(x.std(0), 0.1 * x.std(0).mean() + 1e-6)

    queries = queries[queries.any(1)] if queries.any(1).sum() > 3 else 0 * queries
    logs = np.log(deviation(keys) / deviation(queries)) / 2
    logs -= logs.mean()
    variety = 1 - np.mean(values.mean(0) ** 2 / (np.mean(values**2, 0) + 1e-30))
    scale = np.exp(min(variety / 0.4, 1) * np.sign(logs) * np.maximum(abs(logs) - 0.3, 0))
    centred, axes = (queries - queries.mean(0)) * scale, np.zeros((3, len(scale)))
    covariance = centred.T @ centred / len(centred)
    negligible = (covariance.trace() / len(scale) / 100) ** 2 + 1e-30
    for i in [0, 1, 2] * 3:
        others = np.delete(axes, i, 0)
        apart = np.eye(len(scale)) - others.T @ (others / (np.square(others).sum(1, keepdims=True) + negligible))
        guess = apart @ (axes[i] if axes[i].any() else queries.std(0))
        axes[i] = apart @ covariance @ guess / np.sqrt(guess @ guess + 1e-30)
    along, overall = np.linalg.norm(axes, axis=1, keepdims=True), covariance.trace() / len(scale)
    rest = max(covariance.trace() - along.sum(), 0) / max(len(scale) - 3, 1)
    axes *= np.sqrt(np.maximum(along - rest, 0) / (rest + 0.3 * overall + 1e-12)) / (along + 1e-30)
    mean, spread = keys.mean(0), np.sqrt(overall + 1e-4 * np.mean((queries.mean(0) * scale) ** 2) + 1e-30)
    return mean**3 / (mean**2 + 2 * keys.var(0) + 1e-30), scale, queries.mean(0) / spread, *axes / scale


@dataclasses.dataclass
class Row:
    calibration: jkv.Calibration | None
    tokens: list = dataclasses.field(default_factory=list)  # (key, value, decoded key, decoded value, scaled queries)
    exact_from: int = 0


class Model:
    def __init__(self, spec, batch_size, calibration=None):
        """A pool, which learns nothing, has the `calibration` False."""
        self.spec, self.calibration, self.exact = spec, calibration, spec.exact or jkv.Exact(0, 0)
        self.rows = [Row(calibration or None) for _ in range(batch_size)]
        span = spec.retention.span + spec.rollback * (type(spec.retention) is not jkv.Full)
        size = min(17, self.exact.first + self.exact.recent, span)
        learns = calibration is None and type(spec.key_format.encoding) is jkv.RotatedInt
        self.sample_size = (size if size > 2 else 1) * learns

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

    def written(self, q, k, v, valid, scale=None):
        """The rows as they would be with their valid tokens."""
        spec, rows = self.spec, []
        k = np.asarray(k).astype(spec.key_format.dtype)
        v = k[..., : spec.value_dim] if spec.latent else np.asarray(v).astype(spec.value_format.dtype)
        q = np.zeros(k.shape) if q is None else np.asarray(q).astype(np.float64)
        q = q.reshape(*k.shape[:3], -1, k.shape[3])
        for b, old in enumerate(self.rows):
            row, start = dataclasses.replace(old, tokens=list(old.tokens)), len(old.tokens)
            row.tokens += [[*map(np.float64, (k[b, i], v[b, i])), None, None, q[b, i]] for i in indices(k, valid, b)]
            if start < self.sample_size <= len(row.tokens) and row.exact_from <= self.exact.first:
                row.calibration, start = self.learned(row.tokens[: self.sample_size], scale), 0
            row.tokens[start:] = self.encoded(row.tokens[start:], row.calibration)
            if spec.exact:
                row.exact_from = max(row.exact_from, len(row.tokens) - spec.exact.recent - spec.rollback)
            rows.append(row)
        return rows

    def learned(self, tokens, scale):
        keys, values = (np.stack([token[i] for token in tokens], 1) for i in (0, 1))
        if len(tokens) == 1:
            heads = map(learn_from_one, keys[:, 0], tokens[0][4] * (scale or self.spec.head_dim**-0.5))
        else:  # the heads of a group take turns
            queries = np.stack([token[4][:, t % token[4].shape[1]] for t, token in enumerate(tokens)], 1)
            queries = queries.astype(jax.numpy.bfloat16).astype(np.float64)
            heads = map(learn_from_many, keys[:, 1:], values[:, 1:], queries[:, 1:])
        arrays = np.float32(list(heads)).swapaxes(0, 1)
        mean, scale, query, *axes = np.where(
            np.isfinite(arrays).all((0, 2), keepdims=True), arrays, np.c_[[0, 1, 0, 0, 0, 0]][..., None]
        )
        return jkv.Calibration(mean, scale, query, tuple(axes))

    def encoded(self, tokens, calibration):
        """With what their codes give. They are padded, so that few shapes are compiled."""
        if not tokens:
            return []
        spec, padded = self.spec, tokens + tokens[:1] * (-len(tokens) % 32)
        k, v = (np.float32([token[i] for token in padded]) for i in (0, 1))

        def decoded(x, format, piece=None):
            own = piece and jax.tree.map(lambda x: np.float32(x)[:, piece], calibration)
            runs = [
                jkv.roundtrip(run[..., piece or slice(None)], format, calibration=own)
                for run in np.split(x, len(x) // 32)
            ]
            return np.concatenate(runs).astype(np.float64)

        size = v.shape[-1] if spec.latent else spec.head_dim
        pieces = [
            decoded(k, spec.key_format, piece) for piece in (slice(size), slice(size, None)) if k[..., piece].size
        ]
        pairs = zip(np.concatenate(pieces, -1), pieces[0] if spec.latent else decoded(v, spec.value_format))
        return [[*token[:2], *pair, token[4]] for token, pair in zip(tokens, pairs)]

    def attend(self, q, k=None, v=None, valid=None, *, mask=None, depths=None, causal=True, write=True, **options):
        """Gives the output, and leaves the log of each softmax's denominator in `self.lse`."""
        q, rows = np.asarray(q).astype(np.float64), self.rows
        after = rows if k is None else self.written(q, k, v, valid, options.get("scale"))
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
        self.rows = [Row(self.calibration or None) if emptied else row for row, emptied in zip(self.rows, mask)]
