"""Finds the code for a call whose arguments have been checked, and runs it.

If the first implementation that could serve it is a native one, it is planned on symbolic sizes,
and the result serves every call of that class of size. Otherwise each problem is dispatched by
itself, so that other plugins and the verbose log see every one.
"""

import math
import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import dense_strides
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import state_of
from prim.desc.sizes import Trace, TracedTensor
from prim.engine import cache, log, registry
from prim.engine.binding import check_match
from prim.engine.dispatch import Dispatch
from prim.engine.implementation import NativeImplementation
from prim.engine.primitive import Primitive
from prim.engine.registry import Entry
from prim.engine.runner import NativeRunner, Range, is_plugin
from prim.functions import engines
from prim.functions.axes import Folding
from prim.functions.engines import EngineKey
from prim.functions.libraries import Allocator, Library
from prim.functions.signature import Arguments, AsFloats, Signature, grouped

_KEPT_SCRATCH_BYTES = 2 << 20
_MOST_CLASSES_OF_SIZE = 64


class _PerThread(threading.local):
    """Each thread keeps some scratch, because allocating it would show in a small call."""

    def __init__(self) -> None:
        self.scratch = np.empty(_KEPT_SCRATCH_BYTES, np.uint8)


_per_thread = _PerThread()


@attrs.frozen
class Scalar:
    name: str
    as_floats: AsFloats
    usual: Any
    """The value that it had when the plan was made. Most calls pass that very object."""
    usual_floats: tuple[float, ...]

    @classmethod
    def of(cls, name: str, as_floats: AsFloats, value: Any) -> "Scalar":
        is_immutable = value is None or type(value) in (bool, int, float)
        return cls(name, as_floats, value if is_immutable else object(), as_floats(value))


@attrs.define(eq=False)
class Plan:
    """The machine code for the calls that have one key."""

    tensors_of: Callable[[Arguments], tuple[Any, ...]]
    """Picks a launch's tensors, in its order."""
    results_of: Callable[[list[Any]], Any]
    """Picks the one result out of a launch, or a tuple of several."""
    allocators: dict[str, Allocator]
    """For each result that the caller does not give."""
    given_results: list[str]
    scalars: list[Scalar]
    engine: EngineKey
    runners: list[NativeRunner]
    """One for each class of size so far, the latest first. The list is never changed in place."""

    def run(self, arguments: Arguments, engine: EngineKey | None) -> Any:
        """The results, or None if every runner declines. Without an engine, it is the default one.

        In place of a new result, the arguments may have its allocator.
        """
        tensors_of = self.tensors_of  # slower called as a method
        tensors = tensors_of(arguments)
        launch = [*tensors, _per_thread.scratch]
        for scalar in self.scalars:
            value = arguments[scalar.name]
            launch += scalar.usual_floats if value is scalar.usual else scalar.as_floats(value)
        runners = self.runners
        for runner in runners:
            if not (engine or runner.is_small or self.engine == engines.current()):
                continue
            run, results_of = runner.run, self.results_of  # likewise
            status = run(launch)
            if status < 0:
                launch[len(tensors)] = np.empty(-status, np.uint8)
                status = run(launch)
            if not status:
                if runner is not runners[0]:
                    self.put_first(runner)
                cache.counts.hits += 1
                return results_of(launch)
        return None

    def scalar_names(self) -> list[str]:
        return [each.name for each in self.scalars]

    def put_first(self, runner: NativeRunner) -> None:
        others = [each for each in self.runners if each is not runner]
        self.runners = [runner, *others][:_MOST_CLASSES_OF_SIZE]


class Call(NamedTuple):
    signature: Signature
    arguments: Arguments
    """With arrays for all the results: writable, and apart from the inputs or one of them."""
    engine: EngineKey
    library: Library
    new_results: tuple[str, ...] = ()
    """Those that the library has laid out, and not the caller."""
    folded: Arguments | None = None
    """For a call over several axes: the arguments with views that have only one."""


def run(call: Call) -> Plan | None:
    """Execute the call, and give the plan if other calls can share it."""
    signature, arguments, engine = call.signature, call.arguments, call.engine
    generation = cache.generation
    key = signature.key(arguments, engine, call.library), call.new_results
    plan = cache.get(key)
    if plan is not None and plan.run(arguments, engine) is not None:
        return plan
    exact = call.folded or arguments
    arrays = signature.present(exact)
    scalars = [as_floats(arguments[name]) for name, as_floats in signature.scalars.items()]
    layouts = [(each.shape, each.strides) for each in arrays.values()]
    exact_key = key, repr(scalars), *layouts  # as text, since -0.0 equals 0.0
    if (primitive := cache.get(exact_key)) is not None:
        cache.counts.hits += 1
    else:
        problem = signature.problem(exact, {n: MemoryDesc.of(each) for n, each in arrays.items()})
        built_in = None if log.events else _built_in(signature, Dispatch(engine.engine, *problem))
        new = built_in and _try_plan(call, built_in)
        # Runners of one plan get the same launch, though they may be of different implementations.
        fits = new and (plan is None or plan.scalar_names() == new.scalar_names())
        if new and fits and new.run(arguments, engine) is not None:
            if plan is not None:
                plan.put_first(*new.runners)
                return plan
            cache.counts.hits -= 1
            cache.counts.misses += 1
            cache.put(key, new, len(arrays), generation)
            return new
        primitive = Primitive(engine.engine.primitive_desc(*problem))
        if not log.events:  # else each call logs its creation, a cache hit included
            cache.put(exact_key, primitive, len(arrays), generation)
    primitive.execute(**grouped(signature.by_field(arrays)))
    return None


class _BuiltIn(NamedTuple):
    entry: Entry
    unusual_scalars: set[str]
    """If one of these had its default, a plugin that comes first could serve the call."""


def _built_in(signature: Signature, dispatch: Dispatch) -> _BuiltIn | None:
    """The first implementation that supports the problem, if that is a native one."""
    unusual: set[str] = set()
    for entry in registry.entries(signature.op):
        lacking = dispatch.lacking(entry)
        if not lacking:
            return _BuiltIn(entry, unusual) if issubclass(entry.cls, NativeImplementation) else None
        if lacking <= signature.scalars.keys():  # the key or a guard fixes anything else
            unusual |= lacking
    return None


def _try_plan(call: Call, built_in: _BuiltIn) -> Plan | None:
    try:
        return _plan(call, built_in)
    except TypeError:
        if not is_plugin(built_in.entry.cls):
            raise
        return None  # its op may need real ints. Any other mistake shows again in dispatch.


def _plan(call: Call, built_in: _BuiltIn) -> Plan | None:
    """With one runner, for this call's class of size. None if the built-in declines."""
    signature, arguments = call.signature, call.arguments
    arrays = signature.present(arguments)
    if not all(each.size for each in arrays.values()):
        return None
    trace = Trace()
    traced, mds = _trace_tensors(trace, call)
    if call.folded:
        first = mds[signature.first_input]
        folding = Folding(first.dims, first.strides, arguments["axis"])
        mds |= {
            n: folding.fold_md(n, md) for n, md in mds.items() if not signature.tensors[n].per_row
        }
        arguments = arguments | {"axis": -1}
    pd = Dispatch(call.engine.engine, *signature.problem(arguments, mds)).first([built_in.entry])
    if pd is None:
        return None
    names = signature.by_field({name: name for name in mds})
    impl = state_of(pd).impl
    if is_plugin(type(impl)) and not _takes_the_call(impl, signature, arguments):
        return None
    slots = {}
    for slot, (field, md) in enumerate(flatten(state_of(pd).arguments)):
        slots[names[field]] = slot
        if md is not mds[names[field]]:  # the pd derives some mds itself, such as a workspace's
            check_match(field, md, mds[names[field]])
    trace.tensors = [traced[name] for name in slots]
    ranges = _unlike_defaults(signature, arguments, built_in, impl.scalar_slots)
    if ranges is None:
        return None
    results = [name for name in signature.results if name in arrays]
    return Plan(
        tensors_of=operator.itemgetter(*slots),
        results_of=operator.itemgetter(*[slots[name] for name in results]),
        allocators={name: call.library.allocator(mds[name].data_type) for name in call.new_results},
        given_results=[name for name in results if name not in call.new_results],
        scalars=[Scalar.of(n, signature.scalars[n], arguments[n]) for n in impl.scalar_slots],
        engine=call.engine,
        runners=[impl.build(trace, ranges)],
    )


def _takes_the_call(impl: Any, signature: Signature, arguments: Arguments) -> bool:
    """Whether a plugin's launch has the call's very tensors and scalars.

    If not, its plan may depend on a value that is neither in the key nor guarded.
    """
    if signature.by_field(signature.present(arguments)).keys() != impl.arguments.keys():
        return False
    passed = {name: as_floats(arguments[name]) for name, as_floats in signature.scalars.items()}
    return passed == {name: (getattr(impl.pd.op_desc, name),) for name in impl.scalar_slots}


def _trace_tensors(
    trace: Trace, call: Call
) -> tuple[dict[str, TracedTensor], dict[str, MemoryDesc]]:
    """What a launch reads or allocates, and the mds. New results follow from the inputs."""
    traced: dict[str, TracedTensor] = {}
    mds = {}
    for name, array in call.signature.present(call.arguments).items():
        if name in call.new_results:
            shape, order = call.library.layout(call.signature, name, call.arguments | traced)
            strides = dense_strides(shape, order)
            for_allocator = call.library.strides(shape, order, array.itemsize)
            traced[name] = TracedTensor(array.itemsize, shape, for_allocator, is_new=True)
        else:
            steps = [stride // array.itemsize for stride in array.strides]
            traced[name] = trace.given(array.itemsize, array.shape, steps)
            shape, strides = traced[name].shape, traced[name].strides
        # A dim of 1 may have any stride, which must not start a class of its own.
        steps = [1 if extent == 1 else step for extent, step in zip(shape, strides, strict=True)]
        mds[name] = MemoryDesc(shape, array.dtype, strides=steps)
    return traced, mds


def _unlike_defaults(
    signature: Signature, arguments: Arguments, built_in: _BuiltIn, slots: Mapping[str, int]
) -> list[Range] | None:
    """Ranges that keep each unusual scalar off its default. None if one cannot be told from it."""
    ranges = []
    for name in built_in.unusual_scalars:
        as_floats = signature.scalars[name]
        defaults = as_floats(attrs.fields_dict(signature.op)[name].default)
        for slot, (own, default) in enumerate(
            zip(as_floats(arguments[name]), defaults, strict=True), slots[name]
        ):
            if own != default:
                far = math.copysign(math.inf, own - default)
                ranges.append(Range(slot, *sorted((math.nextafter(default, far), far))))
                break
        else:
            return None
    return ranges
