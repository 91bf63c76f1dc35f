"""Row functions that the stored graphs name."""

import stored_functions

from prim.interop import torch as P

rms_norm = P.rowwise(stored_functions.rms_norm)


def scaling(gain, name="scaled"):
    """A factory: its functions have the same name."""

    def scaled(x):
        return x * gain

    scaled.__name__ = name
    return P.rowwise(scaled)
