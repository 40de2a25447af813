"""What a quantized weight stands for, by NumPy and ml_dtypes alone."""

import numpy as np

TYPES = {"int8": "int8", "e4m3": "float8_e4m3fn", "e2m1": "float4_e2m1fn", "e8m0": "float8_e8m0fnu"}


def values_of(weight):
    def nibbles(pairs):
        return np.stack([pairs % 16, pairs // 16], axis=-1).reshape(len(pairs), -1)

    def floats(codes, name):
        return np.ascontiguousarray(codes).view(TYPES.get(name, codes.dtype)).astype(np.float64)

    kind = weight.format
    codes = np.asarray(weight.codes)
    values = floats(nibbles(codes) if kind.bits == 4 else codes, kind.element)
    groups = np.arange(weight.shape[1])
    values = values[:, groups]
    groups = groups // kind.group
    if weight.zeros is not None:
        values -= nibbles(np.asarray(weight.zeros).T)[:, groups]

    def factors(codes, of_blocks):
        by_input = floats(np.asarray(codes).T, kind.scale)[:, groups]
        return (
            by_input if of_blocks is None else by_input * np.asarray(of_blocks).T[:, groups * kind.group // kind.block]
        )

    values = values * factors(weight.scales, weight.block_scales)
    if weight.minimums is not None:
        values += factors(weight.minimums, weight.block_minimums)
    return values * np.asarray(weight.row_scales)[:, None]


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
