"""An example plugin for prim. It uses public names only."""

from prim_example.njit_softmax import NjitSoftmax
from prim_example.norm import RMSNorm, RowRMSNorm, rms_norm
from prim_example.softmax import RowSoftmax

__all__ = ["NjitSoftmax", "RMSNorm", "RowRMSNorm", "RowSoftmax", "rms_norm"]
