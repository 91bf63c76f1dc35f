"""Numba has no bf16, so these arrays hold its bits as uint16."""

import numba
import numpy as np

from prim.interop.numba import bf16_to_f32, exp, f32_to_bf16, running_max, running_sum


@numba.njit(nogil=True, error_model="numpy")
def softmax_rows(src: np.ndarray, dst: np.ndarray, exponentials: np.ndarray) -> None:
    rows, length = src.shape
    for row in range(rows):
        top = np.float32(-np.inf)
        for index in range(length):
            top = running_max(top, bf16_to_f32(src[row, index]))
        total = np.float32(0)
        for index in range(length):
            exponentials[index] = exp(bf16_to_f32(src[row, index]) - top)
            total = running_sum(total, exponentials[index])
        scale = np.float32(1) / total
        for index in range(length):
            dst[row, index] = f32_to_bf16(exponentials[index] * scale)
