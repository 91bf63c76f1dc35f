import copy
import logging
import pickle

import numpy as np
import pytest
from helpers import logits, run, run_code

import prim
from prim import InvalidArguments
from prim.engine import isa

DESC = prim.SoftmaxForward(prim.MemoryDesc((4, 6), "f32"))


def test_implementation_list():
    engine = prim.Engine()
    names = [f"simd:{engine.isa}", f"numba:{engine.isa}", "ref:any"]
    assert [pd.impl_name for pd in engine.primitive_descs(DESC)] == names
    last = engine.primitive_desc(DESC, impl="simd").next_impl().next_impl()
    assert (last.impl_name, last.next_impl()) == ("ref:any", None)
    prefixes = "simd", "numba", "REF"
    assert [engine.primitive_desc(DESC, impl=name).impl_name for name in prefixes] == names
    with pytest.raises(prim.Unimplemented, match=r"'gpu'.*ref:any"):
        engine.primitive_desc(DESC, impl="gpu")


def test_declining_gives_the_reason():
    engine, attr = prim.Engine(), prim.Attr(post_ops=[prim.Eltwise("mish")])
    desc = prim.SoftmaxForward(DESC.src, temperature=1e-20)
    simd, numba, reference = verdicts = engine.explain(desc, attr)
    assert (simd.accepted, reference.accepted) == (False, True)
    assert repr(verdicts) == f"{simd.name}: declines: {simd.reason}\n{numba}\nref:any: accepts"
    with pytest.raises(prim.Unimplemented, match=r"simd.*temperature"):
        engine.primitive_desc(desc, attr, impl="simd")
    with pytest.raises(prim.Unimplemented, match="post_ops"):
        engine.primitive_desc(prim.Sum([DESC.src]), attr)


def test_error_types():
    assert issubclass(prim.DataNotBound, InvalidArguments)
    assert {prim.PrimError, ValueError} < set(InvalidArguments.__mro__)
    assert {prim.PrimError, NotImplementedError} < set(prim.Unimplemented.__mro__)


def test_engine_arguments(monkeypatch):
    engine = prim.Engine("CPU", max_isa="Portable", threads=np.int32(5))
    assert (engine.isa, engine.threads) == ("portable", 5)
    assert pickle.loads(pickle.dumps(engine)) == engine
    monkeypatch.setenv("OMP_NUM_THREADS", "6,2")
    assert prim.Engine().threads == 6
    monkeypatch.setenv("PRIM_NUM_THREADS", "7")
    monkeypatch.setenv("PRIM_MAX_CPU_ISA", "PORTABLE")
    assert prim.Engine() == prim.Engine(max_isa="portable", threads=7)
    for name, value in (("kind", "gpu"), ("max_isa", "sse2"), ("threads", 0), ("threads", 1.5)):
        with pytest.raises(InvalidArguments, match=name):
            prim.Engine(**{name: value})


@pytest.mark.parametrize(
    "setting",
    [
        *("PRIM_NUM_THREADS=many", "PRIM_NUM_THREADS=0", "PRIM_MAX_CPU_ISA=avx3"),
        *("PRIM_VERBOSE=loud", "PRIM_PRIMITIVE_CACHE_CAPACITY=-1"),
    ],
)
def test_bad_setting(setting, monkeypatch):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidArguments, match=f"{name}: expected .* got '{value}'"):
        prim.Engine()


def test_primitive_cache_drops_the_least_recently_used(settings):
    settings("PRIM_PRIMITIVE_CACHE_CAPACITY", "2")
    engine = prim.Engine()
    prim.clear_caches()
    for rows in (1, 2, 1, 3, 1, 2):
        desc = prim.SoftmaxForward(prim.MemoryDesc((rows, 5), "f32"))
        prim.Primitive(engine.primitive_desc(desc))
    assert prim.cache_info()[:4] == (2, 4, 2, 2)
    prim.clear_caches()
    assert prim.cache_info() == (0, 0, 0, 2, 0, 0)
    settings("PRIM_PRIMITIVE_CACHE_CAPACITY", "0")
    assert [prim.softmax([0, 0]).tolist() for _ in range(2)] == [[0.5, 0.5]] * 2
    assert prim.cache_info()[:4] == (0, 2, 0, 0)


def test_verbose_lines(settings, caplog):
    x = logits((4, 6))
    with caplog.at_level(logging.DEBUG, "prim"):
        prim.softmax(x)
        assert caplog.messages == []
        settings("PRIM_VERBOSE", "1")
        prim.clear_caches()
        prim.softmax(x)
        prim.softmax(x)
        prim.Engine().primitive_desc(prim.SoftmaxForward(DESC.src, temperature=1e-20))
    lines = [message.split(",") for message in caplog.messages]
    operations = ["create:cache_miss", "exec", "create:cache_hit", "exec"]
    assert [line[2] for line in lines] == [*operations, "create:dispatch"]
    assert {len(line) for line in lines} == {12}
    assert lines[1][3:6] == ["cpu", "softmax", f"simd:{prim.Engine().isa}"]
    assert lines[1][-2] == "4x6" and float(lines[1][-1]) > 0
    assert "the temperature is outside" in lines[-1][-1]


@pytest.mark.parametrize(
    ("level", "tier"),
    [
        ("SSE41", "portable"),
        ("AVX2_VNNI", "avx2"),
        ("AVX512_CORE_VNNI", "avx512_core"),
        ("AVX512_CORE_AMX", "avx512_core_bf16"),
    ],
)
def test_onednns_levels_give_the_tier_at_or_below(monkeypatch, level, tier):
    monkeypatch.setattr(
        isa, "available_tiers", lambda: ("portable", "avx2", "avx512_core", "avx512_core_bf16")
    )
    monkeypatch.setenv("PRIM_MAX_CPU_ISA", level)
    assert prim.Engine().isa == tier


def test_a_pd_can_be_copied_but_not_pickled():
    pd = prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc((4, 6), "f32")))
    with pytest.raises(TypeError, match="pickle its op descriptor"):
        pickle.dumps(pd)
    for twin in (copy.copy(pd), copy.deepcopy(pd)):
        assert (twin.impl_name, twin.dst_md) == (pd.impl_name, pd.dst_md)


def test_onednns_verbose_words(settings, caplog):
    settings("PRIM_VERBOSE", "error,check,profile_exec,filter=soft|logsum")
    prim.Engine()
    with caplog.at_level(logging.INFO, "prim"):
        prim.softmax([1.0]), prim.convert([1.0], "f32"), prim.logsumexp([1.0])
    assert [message.split(",")[4] for message in caplog.messages] == ["softmax", "logsumexp"]


def test_verbose_prints_without_any_logging_setup():
    lines = run_code("check()", PRIM_VERBOSE="profile_exec").stderr.splitlines()
    assert [line.split(",")[2] for line in lines] == ["exec"]


def test_without_the_jit_the_reference_runs():
    assert run_code("print(check())", NUMBA_DISABLE_JIT=1).stdout == "ref:any\n"


def test_heavy_imports_wait_until_they_are_needed():
    code = """
import sys, numpy
before = set(sys.modules)
import prim
assert "numpy.random" not in set(sys.modules) - before
heavy = {"numba", "ml_dtypes", "torch", "dask", "scipy", "jax"}
assert not (heavy | {"llvmlite"}) & set(sys.modules)
pd = prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc((512, 1000), "bf16")))
assert not heavy & set(sys.modules)
prim.Primitive(pd).execute(src=prim.Memory(pd.src_md), dst=prim.Memory(pd.dst_md))
assert heavy & set(sys.modules) <= {"numba", "scipy"}
"""
    run("-c", code)
