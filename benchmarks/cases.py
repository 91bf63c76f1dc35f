"""The cases, and each group's goal for the geometric mean of (fastest peer's time / prim's)."""

from typing import Any, NamedTuple


class Group(NamedTuple):
    name: str
    problem: str
    """The function in `problems` that sets a case up."""
    goal: float | None
    cases: list[tuple[Any, ...]]
    data_types: tuple[str, ...] = ("f32", "bf16")

    def label(self, case: tuple[Any, ...]) -> str:
        if isinstance(case[0], int):
            return " x ".join(map(str, case))
        return "x".join(map(str, case[0])) + (f" axis {case[1]}" if case[1:2] > (-1,) else "")


_SEGMENTATION = (2, 19, 128, 256), 1
_FORWARD: list[tuple[Any, ...]] = [
    *(((rows, cols),) for rows, cols in ((262144, 2), (256, 10), (8192, 64), (96, 1000))),
    *((shape,) for shape in ((12, 512, 512), (1, 128256), (64, 50257), (512, 50257))),
    _SEGMENTATION,
    ((448, 16, 28, 28), 1),
    ((4096, 256), 0),
]
_BACKWARD = [((8192, 64),), ((96, 1000),), ((12, 512, 512),), ((64, 50257),), _SEGMENTATION]
_CONVERSIONS = ("f32>bf16", "bf16>f32", "f32>f16", "f16>f32")

GROUPS = [
    Group("softmax", "softmax", 2, _FORWARD),
    Group("log_softmax", "log_softmax", 2, _FORWARD),
    Group("backward", "backward", 1.2, _BACKWARD),
    Group("attention", "attention", 4, [((12, 512, 512),), ((12, 1, 1024),)]),
    Group("loss", "loss", 6, [((4096, 10),), ((256, 1000),), ((512, 50257),), _SEGMENTATION]),
    Group("sum", "scaled_sum", 1.5, [(65536, 2), (65536, 4), (2**20, 16), (2**24, 4)]),
    Group("convert", "convert", 1, [(65536,), (2**24,)], _CONVERSIONS),
    Group("f64", "softmax", 3, [((8192, 64),), ((96, 1000),), ((64, 50257),)], ("f64",)),
]

_ELEMENTS = 2**20
_LENGTHS = sorted(
    {*range(1, 10), 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 100, 128, 197, 256, 512, 1000}
    | {2048, 4096, 10**4, 32000, 10**5, 2**18, 2**18 + 1, 10**6}
)
_INNER_SIZES = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 49, 64, 100, 256, 1000, 1024, 4096)

SWEEPS = [
    Group("length", "softmax", None, [((max(_ELEMENTS // n, 1), n),) for n in _LENGTHS]),
    Group("inner", "softmax", None, [((_ELEMENTS // 64 // n, 64, n), 1) for n in _INNER_SIZES]),
    Group("half_masked", "softmax", None, [((96, 1000), -1, "softmax", True)]),
]
