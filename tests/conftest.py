import contextlib
import importlib
import itertools
import os

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

# Idle threads must sleep, not spin, while several test processes share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("PRIM_")]:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        del os.environ[name]

import prim  # noqa: E402
from prim.engine.isa import available_tiers  # noqa: E402
from prim.engine.tiers import TIERS  # noqa: E402
from prim.functions import plans  # noqa: E402
from prim.testing.scratch import POISONS, poison_bytes  # noqa: E402

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")


def _with_marks(tier):
    if tier == available_tiers()[-1]:
        return tier
    is_similar = tier.startswith("avx512")
    return pytest.param(tier, marks=pytest.mark.similar_tier if is_similar else pytest.mark.slow)


_BEST_TIER_FIRST = [_with_marks(tier) for tier in TIERS]


def pytest_configure(config):
    """Kernels outlive the run, as they do for users. `pytest --cache-clear` starts cold."""
    folder = config.rootpath / ".pytest_cache" / "d" / "kernels"
    os.environ.setdefault("PRIM_CACHE_DIR", str(folder))


def pytest_itemcollected(item):
    """Below AVX-512, every tier multiplies bf16 alike, so one of them is enough for CI."""
    if item.path.name == "test_attention_bf16.py" and "portable" in item.name:
        item.add_marker(pytest.mark.similar_tier)


@pytest.fixture(autouse=True)
def poisoned_scratch():
    """Before each call of a function, the thread's kept scratch gets NaN or inf, in turn."""
    poisons = itertools.cycle(POISONS)
    run = plans.Plan.run

    def run_on_poison(plan, arguments, engine):
        types = [str(getattr(each, "dtype", "")) for each in arguments.values()]
        real = prim.DataType.f64 if any("float64" in each for each in types) else prim.DataType.f32
        poison_bytes(plans._per_thread.scratch, next(poisons), real)
        return run(plan, arguments, engine)

    plans.Plan.run = run_on_poison  # a test's `monkeypatch.undo()` must leave it in place
    yield
    plans.Plan.run = run


def _engine_for(tier):
    if tier not in available_tiers():
        pytest.skip(f"this CPU lacks {tier}")
    engine = prim.Engine(max_isa=tier, threads=3)
    assert engine.isa == tier
    return engine


@contextlib.contextmanager
def _only(prefix):
    """Leaves dispatch no choice, so that nothing can quietly fall to another implementation."""
    others = [cls for cls in prim.implementations() if not cls.name.startswith(prefix)]
    for cls in others:
        prim.unregister(cls)
    try:
        yield
    finally:
        for cls in others:
            prim.register(cls)


@pytest.fixture
def only():
    """`with only("ref"):` leaves dispatch no other implementation."""
    return _only


@pytest.fixture(params=TIERS)
def any_engine(request):
    """An engine for each tier, with every implementation."""
    return _engine_for(request.param)


@pytest.fixture(params=_BEST_TIER_FIRST)
def engine(request):
    """As `any_engine`, but the tiers other than this CPU's best wait for `-m slow`."""
    return _engine_for(request.param)


@pytest.fixture(params=[*_BEST_TIER_FIRST, "ref"])
def backend(request):
    """Each tier's SIMD code alone, and then the reference alone; the functions use it too."""
    is_reference = request.param == "ref"
    chosen = prim.Engine() if is_reference else _engine_for(request.param)
    with _only("ref" if is_reference else "simd"), prim.using(chosen):
        yield chosen


@pytest.fixture(params=["simd", "ref"])
def best(request):
    """The best tier's SIMD code alone, and then the reference alone."""
    with _only(request.param), prim.using(prim.Engine(threads=3)) as chosen:
        yield chosen


@pytest.fixture
def simd():
    with _only("simd"), prim.using(prim.Engine(threads=3)) as chosen:
        yield chosen


@pytest.fixture
def register():
    """prim.register, undone after the test."""
    before = prim.implementations()
    yield prim.register
    for cls in prim.implementations():
        if cls not in before:
            prim.unregister(cls)


@pytest.fixture
def segments(monkeypatch, register, pytestconfig):
    """The example plugin's package, whose implementations are registered only for the test."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples/segment_softmax")
    package = importlib.import_module("prim_segments")
    for cls in (package.VectorForward, package.VectorBackward):
        if cls not in prim.implementations():
            register(cls)
    return package


@pytest.fixture
def settings(monkeypatch):
    """Sets an environment variable, whose effect on prim is undone after the test."""
    yield monkeypatch.setenv
    monkeypatch.undo()
    prim.Engine()
    prim.clear_caches()
