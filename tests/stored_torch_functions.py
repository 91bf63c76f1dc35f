"""Row functions that the stored graphs name."""

import stored_functions

from prim.interop import torch as P

rms_norm = P.rowwise(stored_functions.rms_norm)
