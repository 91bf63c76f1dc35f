"""The packaged oneDNN library, through its C API."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np

_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_ALGORITHMS = {"softmax": 0x30000, "log_softmax": 0x30001}
_SRC = 1
_DST = 17
_DIFF_SRC = 129
_DIFF_DST = 145
_FIRST_SOURCE = 1024
_SCALES = 4096
_ZERO_POINTS = 8192
_TRAINING = 64


class _Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


class OneDnn:
    """Each method returns a function that runs the primitive on the given arrays.

    They raise NotImplementedError where oneDNN has no implementation for this CPU.
    """

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libdnnl.so.3")
        self._engine = self._create("engine", 1, c_size_t(0))
        self._stream = self._create("stream", self._engine, 1)
        self._library.dnnl_version.restype = ctypes.POINTER(c_int * 3)
        self.__version__ = ".".join(map(str, self._library.dnnl_version().contents))

    def _create(self, what: str, *arguments: object, suffix: str = "") -> c_void_p:
        handle = c_void_p()
        if status := self._library[f"dnnl_{what}_create{suffix}"](byref(handle), *arguments):
            raise NotImplementedError(f"oneDNN's {what} gave status {status}")
        return handle

    def _md(self, array: np.ndarray) -> c_void_p:
        steps = [stride // array.itemsize for stride in array.strides]
        dims = (c_int64 * 12)(*array.shape)
        strides = (c_int64 * 12)(*steps)
        if array.dtype.name not in _TYPES:
            raise NotImplementedError(f"oneDNN has no {array.dtype} on a CPU")
        arguments = array.ndim, dims, _TYPES[array.dtype.name], strides
        return self._create("memory_desc", *arguments, suffix="_with_strides")

    def _bind(self, pd: c_void_p, arrays: dict[int, np.ndarray]) -> Callable[[], object]:
        table = (_Argument * len(arrays))()
        for entry, (index, array) in zip(table, arrays.items(), strict=True):
            memory = self._create(
                "memory", self._md(array), self._engine, c_void_p(array.ctypes.data)
            )
            entry.index = index
            entry.memory = memory
        execute = self._library.dnnl_primitive_execute
        primitive = self._create("primitive", pd)
        return functools.partial(execute, primitive, self._stream, len(table), table)

    def _softmax_pd(self, src: np.ndarray, axis: int, algorithm: str) -> c_void_p:
        arguments = _TRAINING, _ALGORITHMS[algorithm], self._md(src), self._md(src), axis % src.ndim
        return self._create("softmax_forward_primitive_desc", self._engine, *arguments, None)

    def softmax(
        self, src: np.ndarray, dst: np.ndarray, axis: int, algorithm: str
    ) -> Callable[[], object]:
        return self._bind(self._softmax_pd(src, axis, algorithm), {_SRC: src, _DST: dst})

    def softmax_backward(
        self, dst: np.ndarray, diff_dst: np.ndarray, diff_src: np.ndarray, axis: int
    ) -> Callable[[], object]:
        md = self._md(dst)
        hint = self._softmax_pd(dst, axis, "softmax")
        arguments = _ALGORITHMS["softmax"], md, md, md, axis % dst.ndim, hint, None
        pd = self._create("softmax_backward_primitive_desc", self._engine, *arguments)
        return self._bind(pd, {_DST: dst, _DIFF_DST: diff_dst, _DIFF_SRC: diff_src})

    def sum(
        self, sources: Sequence[np.ndarray], scales: Sequence[float], dst: np.ndarray
    ) -> Callable[[], object]:
        count = len(sources)
        arguments = count, (c_float * count)(*scales), (c_void_p * count)(*map(self._md, sources))
        pd = self._create("sum_primitive_desc", self._engine, self._md(dst), *arguments, None)
        return self._bind(pd, {_DST: dst, **dict(enumerate(sources, _FIRST_SOURCE))})

    def reorder(self, src: np.ndarray, dst: np.ndarray) -> Callable[[], object]:
        arguments = self._md(src), self._engine, self._md(dst), self._engine, None
        return self._bind(
            self._create("reorder_primitive_desc", *arguments), {_SRC: src, _DST: dst}
        )

    def quantizing_reorder(
        self,
        src: np.ndarray,
        dst: np.ndarray,
        scale: np.ndarray,
        zero_point: np.ndarray | None,
        axis: int | None,
    ) -> Callable[[], object]:
        """The scale and the zero point belong to whichever tensor has integers."""
        side = _DST if dst.dtype.kind in "iu" else _SRC
        mask = 0 if axis is None else 1 << axis % src.ndim
        attr = self._create("primitive_attr")
        arrays = {_SRC: src, _DST: dst, _SCALES | side: scale}
        self._library.dnnl_primitive_attr_set_scales_mask(attr, side, mask)
        if zero_point is not None:
            self._library.dnnl_primitive_attr_set_zero_points_mask(attr, side, mask)
            arrays[_ZERO_POINTS | side] = zero_point
        arguments = self._md(src), self._engine, self._md(dst), self._engine, attr
        return self._bind(self._create("reorder_primitive_desc", *arguments), arrays)
