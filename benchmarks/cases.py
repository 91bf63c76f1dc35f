"""The cases that prim runs beside its peers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import attention, problems, recipes
from benchmarks.problem import Problem, Shape
from benchmarks.quantization import quantization
from benchmarks.row_functions import rowwise


class Case(NamedTuple):
    shape: Shape
    options: dict[str, Any] = {}

    @property
    def label(self) -> str:
        options = [f"{name} {value}" for name, value in self.options.items()]
        return " ".join(["x".join(map(str, self.shape)), *options])


class Group(NamedTuple):
    name: str
    make: Callable[..., Problem]
    cases: list[Case]
    data_types: tuple[str, ...] = ("f32", "bf16")


def _cases(*shapes: Shape, **options: Any) -> list[Case]:
    return [Case(shape, options) for shape in shapes]


_SHORT = _cases((262144, 2), (256, 10), (8192, 64))
_IN_CACHE = _cases((128, 300), (96, 1000), (16, 4096), (1, 128256))
_LARGE = _cases((1024, 1001), (12, 512, 512), (64, 50257), (512, 50257))
_SEGMENTATION = _cases((2, 19, 128, 256), axis=1)
_STRIDED = [
    *_SEGMENTATION,
    *_cases((448, 16, 28, 28), axis=1),
    *_cases((4096, 256), (5000, 200), axis=0),
]
_FORWARD = _SHORT + _IN_CACHE + _LARGE + _STRIDED
_TYPICAL = _cases((8192, 64), (96, 1000), (64, 50257))
_VOCABULARIES = _cases((256, 1000), (128, 151936))
_HIDDEN_STATES = (128, 768), (2048, 768), (512, 4096)
_IMAGES = (1, 64, 56, 56), (32, 64, 56, 56), (8, 256, 14, 14), (8, 3, 224, 224)
_QUANTIZED = [
    *_cases((128, 768), (4096, 4096)),
    *_cases((512, 768), (4096, 4096), axis=0),
    *_cases((512, 768), (8, 64, 56, 56), axis=1),
]
_SUMS = [
    *_cases((2**16,), count=2),
    *_cases((2**16,), (2**24,), count=4),
    *_cases((2**20,), count=16),
]
_ENCODERS = _cases(
    (16, 12, 64, 32),
    (8, 12, 77, 64),
    (4, 12, 197, 64),
    (4, 12, 256, 32),
    (1, 12, 512, 64),
    (1, 6, 1500, 64),
)
_PROMPTS = [
    *_cases((1, 12, 512, 64), (1, 12, 1024, 64)),
    *_cases((1, 8, 1024, 128), kv_heads=2),
    *_cases((1, 9, 2048, 64), kv_heads=3),
]
_CACHES = [
    *_cases((1, 12, 500, 64)),
    *_cases((1, 9, 4096, 64), kv_heads=3),
    *_cases((4, 14, 2000, 64), kv_heads=2),
    *_cases((1, 32, 1024, 128), (1, 32, 8000, 128), kv_heads=8),
    *_cases((1, 8, 8000, 256), kv_heads=1),
]
_TRAINING = [
    *_cases((4, 12, 256, 32), (1, 12, 512, 64)),
    *_cases((1, 6, 1024, 64), causal=True),
    *_cases((1, 4, 1024, 128), kv_heads=1, causal=True),
]


def _softmax(**options: Any) -> Callable[..., Problem]:
    return functools.partial(problems.softmax, **options)


def _rowwise(formula: str) -> Callable[..., Problem]:
    return functools.partial(rowwise, formula=formula)


GROUPS = [
    Group("encoder", attention.encoder, _ENCODERS),
    Group("causal", attention.causal, _PROMPTS),
    Group("decoding", attention.decoding, _CACHES),
    Group("window", attention.window, _cases((1, 4, 2048, 64), left=128)),
    Group("packed", attention.packed, _cases((1, 4, 2048, 64), documents=8)),
    Group("training", attention.training, _TRAINING),
    Group("dropout", functools.partial(attention.training, dropout=0.1), _TRAINING[:3]),
    Group("softmax", _softmax(), _FORWARD),
    Group("log_softmax", _softmax(algorithm="log_softmax"), _FORWARD),
    Group("backward", problems.backward, _TYPICAL + _cases((12, 512, 512)) + _SEGMENTATION),
    Group("masked", problems.masked_softmax, _cases((12, 512, 512), (12, 1, 1024))),
    Group("loss", problems.loss, _cases((4096, 10), (256, 1000), (512, 50257)) + _SEGMENTATION),
    Group("capped_loss", recipes.capped_loss, _VOCABULARIES),
    Group("entropy_loss", recipes.entropy, _VOCABULARIES),
    Group("kl", functools.partial(recipes.divergence, kind="kl"), _VOCABULARIES),
    Group("js", functools.partial(recipes.divergence, kind="js"), _VOCABULARIES),
    Group("logsumexp", problems.logsumexp, _TYPICAL),
    Group(
        "scipy_b",
        problems.weighted_logsumexp,
        _cases((1000, 1000)) + _cases((1000, 1000), axis=0),
        ("f64",),
    ),
    Group("f64", _softmax(), _TYPICAL, ("f64",)),
    Group("sum", problems.scaled_sum, _SUMS),
    Group(
        "convert",
        problems.convert,
        _cases((2**16,), (2**24,)),
        ("f32>bf16", "bf16>f32", "f32>f16", "f16>f32"),
    ),
    Group("quantize", quantization, _QUANTIZED, ("f32>s8", "f32>u8")),
    Group("dequantize", quantization, _QUANTIZED, ("s8>f32", "u8>f32")),
    Group(
        "transpose",
        problems.transpose,
        _cases(*_IMAGES, to="nhwc") + _cases(*_IMAGES, to="nchw"),
        ("f32",),
    ),
    Group("numba", _softmax(impl="numba"), _cases((96, 1000), (12, 512, 512), (64, 50257))),
    Group("rms_norm", _rowwise("rms_norm"), _cases(*_HIDDEN_STATES)),
    Group("layer_norm", _rowwise("layer_norm"), _cases(*_HIDDEN_STATES)),
    Group("entropy", _rowwise("entropy"), _TYPICAL),
]
HEADLINE_GROUPS = (
    "softmax",
    "encoder",
    "causal",
    "decoding",
    "training",
    "logsumexp",
    "loss",
    "kl",
    "rms_norm",
)

_ELEMENTS = 2**20
_LENGTHS = (2, 5, 16, 33, 64, 197, 512, 1000, 4096, 32000, 2**18, 10**6)
_SIZES = [(1, 10), (1, 100), *[(rows, 1000) for rows in (1, 3, 10, 30, 100, 1000, 10000)]]
_INNER_SIZES = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 49, 64, 100, 256, 1000, 1024, 4096)

SWEEPS = [
    Group("tokens", attention.causal, _cases(*[(1, 4, 2**n, 64) for n in range(6, 13)]), ("f32",)),
    Group("length", _softmax(), _cases(*[(_ELEMENTS // n, n) for n in _LENGTHS])),
    Group("size", _softmax(through_function=True), _cases(*_SIZES), ("f32",)),
    Group(
        "inner", _softmax(), _cases(*[(_ELEMENTS // 64 // n, 64, n) for n in _INNER_SIZES], axis=1)
    ),
    Group("half_masked", _softmax(half_masked=True), _cases((96, 1000))),
]
BY_NAME = {group.name: group for group in GROUPS + SWEEPS}


def set_up(group: str, data_type: str, label: str) -> Problem:
    """The problem with this process's contenders, whose results have been checked."""
    case = next(each for each in BY_NAME[group].cases if each.label == label)
    problem = BY_NAME[group].make(data_type, case.shape, **case.options)
    problem.check()
    return problem
