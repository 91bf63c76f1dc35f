"""Lazy versions of prim's functions for Dask arrays. The axis may be split across chunks."""

try:
    import dask.array  # noqa: F401
except ImportError as error:
    raise ImportError(
        "prim.interop.dask needs Dask: pip install 'dask[array]' (prim-dnn's extra 'dask')"
    ) from error

from prim.interop.dask.activations import log_softmax, logsumexp, softmax
from prim.interop.dask.loss import cross_entropy
from prim.interop.dask.sum import scaled_sum

__all__ = ["cross_entropy", "log_softmax", "logsumexp", "scaled_sum", "softmax"]
