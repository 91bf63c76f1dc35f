"""An example plugin for prim. It uses public names only."""

from prim_example.njit_softmax import NjitSoftmax
from prim_example.rms_norm import RMSNorm, VectorRMSNorm
from prim_example.softmax import OnlineSoftmax

__all__ = ["NjitSoftmax", "OnlineSoftmax", "RMSNorm", "VectorRMSNorm"]
