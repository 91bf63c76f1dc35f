"""Row functions that the stored pickles name."""

import numpy as np

import prim


@prim.rowwise
def rms_norm(x, weight, *, eps=1e-6):
    return x / np.sqrt((x * x).mean() + eps) * weight


def centred(x):
    return x - x.mean()
