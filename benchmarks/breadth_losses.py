"""Softmax, losses and normalisation of 256 MiB of logits from a file."""

import numpy as np

import ndfold as nf
from benchmarks.breadth_sides import GIBIBYTES, row_by_row, sides, signed


def softmax(x):
    masses = x - x.max(axis=1, keepdims=True)
    np.exp(masses, out=masses)
    masses /= masses.sum(axis=1, keepdims=True)
    return masses


def log_softmax(x):
    shifted = x - x.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def cross_entropy(x, labels):
    return -log_softmax(x)[np.arange(len(x)), labels]


def softmax_entropy(x):
    logs = log_softmax(x)
    return -np.vecdot(np.exp(logs), logs)


def kl_divergence(x, y):
    logs = log_softmax(x)
    return np.vecdot(np.exp(logs), logs - log_softmax(y))


def layer_norm(x):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + 1e-5)


def quantised(x):
    return np.rint(x * (127 / abs(x).max(axis=1, keepdims=True))).astype(np.int8)


def jobs(data):
    logits, others = signed(data), data.matrix(GIBIBYTES)
    labels = data.derived("labels", others, lambda x: (x[:, 0] * (x.shape[1] - 1)).astype(int))
    return {
        "softmax": row_by_row(lambda x: x.softmax(), logits, theirs=softmax),
        "log_softmax": row_by_row(lambda x: x.log_softmax(), logits, theirs=log_softmax),
        "cross_entropy": row_by_row(nf.cross_entropy, logits, labels, theirs=cross_entropy),
        "softmax_entropy": row_by_row(lambda x: x.softmax_entropy(axis=1), logits, theirs=softmax_entropy),
        "kl_divergence": row_by_row(nf.kl_divergence, logits, others, theirs=kl_divergence),
        "accuracy": sides(lambda x, wanted: (x.argmax(axis=1) == wanted).mean(), logits, labels),
        "mean squared error": sides(lambda x, y: ((x - y) ** 2).mean(), logits, others),
        "layer normalisation": row_by_row(layer_norm, logits),
        "rows quantised to int8": row_by_row(quantised, logits),
    }
