"""Reshaping, joining, slicing and casting 256 MiB from a file, in NumPy's spelling."""

import numpy as np

from benchmarks.breadth_sides import GIBIBYTES, row_by_row, sides, signed

SIDE = 64  # of an image


def pooled(x):
    return x.reshape(-1, SIDE // 2, 2, SIDE // 2, 2).max(axis=(2, 4))


def pooled_by_slices(x):
    images = x.reshape(-1, SIDE, SIDE)
    rows = np.maximum(images[:, ::2], images[:, 1::2])
    return np.maximum(rows[..., ::2], rows[..., 1::2])


def channels_first(images):
    return images.transpose(0, 3, 1, 2).astype(np.float32) / 255


def jobs(data):
    matrix, other = data.matrix(GIBIBYTES), signed(data)
    images = data.derived(
        "images", matrix, lambda x: (x[:, :3072] * 255).astype(np.uint8).reshape(-1, 32, 32, 3)
    )
    return {
        "np.concatenate of two files": sides(lambda x, y: np.concatenate([x, y]), matrix, other),
        "np.hstack of two files": sides(lambda x, y: np.hstack([x, y]), matrix, other),
        "mean of a np.stack": sides(lambda x, y: np.stack([x, y]).mean(axis=0), matrix, other),
        "2 x 2 max pooling": row_by_row(pooled, matrix, theirs=pooled_by_slices),
        "uint8 images to channels first": sides(channels_first, images),
        "np.pad": sides(lambda x: np.pad(x, 8), matrix),
        "np.roll": sides(lambda x: np.roll(x, 100, axis=1), matrix),
        "np.fliplr": sides(np.fliplr, matrix),
        "np.repeat": sides(lambda x: np.repeat(x[:, :1024], 4, axis=1), matrix),
        "np.tril": sides(np.tril, matrix),
        "every fourth row and column": sides(lambda x: x[::4, ::4], matrix),
        "100 listed columns": row_by_row(lambda x: x[:, np.arange(100) * 37], matrix),
        "to float16": sides(lambda x: x.astype(np.float16), matrix),
        "np.where and np.clip": row_by_row(lambda x: np.where(x > 0, np.clip(x, 1, 3), 0), other),
    }
