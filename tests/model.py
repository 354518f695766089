"""The contract in float64 NumPy, one token at a time, sharing no logic with jkv.

Only the codec is borrowed, through `jkv.roundtrip`; test_encodings.py checks that on its own.
"""

import copy
import dataclasses

import numpy as np

import jkv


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

    def view(self, row, p, exact_from):
        exact, seen = self.spec.exact, [t for t in range(p + 1) if self.sees(p, t)]
        pairs = [
            row.tokens[t][:2]
            if exact and (t < exact.first or (p - t < exact.recent and t >= exact_from))
            else row.tokens[t][2:]
            for t in seen
        ]
        return np.array([k for k, _ in pairs]), np.array([v for _, v in pairs]), seen

    def update(self, k, v, valid=None):
        spec = self.spec
        k, v = np.asarray(k).astype(spec.key_format.dtype), np.asarray(v).astype(spec.value_format.dtype)
        decoded = (jkv.roundtrip(k, spec.key_format, calibration=self.calibration), jkv.roundtrip(v, spec.value_format))
        arrays = [np.asarray(x).astype(np.float64) for x in (k, v, *decoded)]
        for b, row in enumerate(self.rows):
            row.tokens += [[x[b, i] for x in arrays] for i in range(k.shape[1]) if valid is None or valid[b][i]]
            if spec.exact:
                row.exact_from = max(row.exact_from, len(row.tokens) - spec.exact.recent - spec.rollback)

    def attend(self, q, k=None, v=None, valid=None, scale=None, softcap=None, sinks=None):
        exact_from = [row.exact_from for row in self.rows]
        if k is not None:
            self.update(k, v, valid)
        q = np.asarray(q).astype(np.float64)
        group = q.shape[2] // self.spec.num_kv_heads
        out = np.zeros((*q.shape[:3], self.spec.value_dim or self.spec.head_dim))
        for b, row in enumerate(self.rows):
            asked = [i for i in range(q.shape[1]) if valid is None or valid[b][i]]
            for p, i in enumerate(asked, len(row.tokens) - len(asked)):
                if p < 0:
                    continue
                keys, values, _ = self.view(row, p, exact_from[b])
                scores = np.einsum("hd,thd->ht", q[b, i], keys.repeat(group, 1)) * (scale or q.shape[3] ** -0.5)
                scores = softcap * np.tanh(scores / softcap) if softcap else scores
                top = scores.max(1, keepdims=True)
                weights = np.exp(scores - top)
                total = weights.sum(1) + (0 if sinks is None else np.exp(np.asarray(sinks) - top[:, 0]))
                out[b, i] = np.einsum("ht,thd->hd", weights, values.repeat(group, 1)) / total[:, None]
        return out

    def read(self, b):
        row = self.rows[b]
        return self.view(row, len(row.tokens) - 1, row.exact_from)

    def trim(self, n):
        for row, count in zip(self.rows, np.broadcast_to(n, len(self.rows))):
            del row.tokens[len(row.tokens) - count :]
            row.exact_from = min(row.exact_from, len(row.tokens))

    def take(self, rows):
        self.rows = [copy.deepcopy(self.rows[b]) for b in rows]

    def reset(self, mask):
        self.rows = [Row() if emptied else row for row, emptied in zip(self.rows, mask)]
