"""From LLVM IR to callable code. Callers hold the setup lock."""

import functools
import sys
from typing import Any

import llvmlite
from llvmlite import binding

from prim.engine import isa
from prim.engine.tiers import TIERS, Family


def signature(tier: str) -> tuple[Any, ...]:
    """Everything about the machine, the compiler and the interpreter that the code depends on."""
    machine = binding.get_process_triple(), isa.host()[0], tier, TIERS[tier].features
    compiler = llvmlite.__version__, binding.llvm_version_info
    return machine, compiler, interpreter()


def interpreter() -> tuple[Any, ...]:
    """The launcher reads Python's objects, whose layout differs between versions and builds."""
    return sys.implementation.cache_tag, object.__basicsize__, tuple.__basicsize__


def _is_foreign(tier: str) -> bool:
    return TIERS[tier].family not in (None, isa.host_family())


def _new_machine(tier: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    family = TIERS[tier].family or isa.host_family()
    triple = binding.get_process_triple()
    if family and _is_foreign(tier):
        triple = f"{family.value}-unknown-linux-gnu"
    # The baseline CPU plus the tier's features: a capped tier gets no higher instruction.
    return binding.Target.from_triple(triple).create_target_machine(
        cpu="x86-64" if family is Family.X86 else "generic",
        features=",".join(f"+{feature}" for feature in TIERS[tier].features),
        opt=2,
        reloc="pic",
        # On Windows a large stack frame calls the system's probe, which may lie anywhere.
        codemodel="large" if "windows" in triple else "small",
        jit=True,
    )


_machine = functools.cache(_new_machine)


def _verify(module: Any) -> None:
    try:
        module.verify()
    except RuntimeError as error:
        if "does not dominate all uses" not in str(error):
            raise
        raise TypeError(
            "a value that was computed inside loop(), sweep(), tasks() or when() is used after it: "
            "make a Var before the block, and assign to its .value inside"
        ) from error


def _optimised(source: str, tier: str) -> Any:
    machine = _machine(tier)
    tuning = "generic" if _is_foreign(tier) else isa.host()[0]
    attributes = f'nounwind "no-builtins" "tune-cpu"="{tuning}"'
    source = source.replace(" nounwind\n", f" {attributes}\n")
    module = binding.parse_assembly(source, binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    _verify(module)
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # Kernels spell out their own vectors and unrolling.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(source: str, tier: str) -> bytes:
    return _machine(tier).emit_object(_optimised(source, tier))


def assembly(source: str, tier: str) -> str:
    return _machine(tier).emit_assembly(_optimised(source, tier))


@functools.cache
def _linker() -> Any:
    return binding.create_mcjit_compiler(
        binding.parse_assembly(""), _new_machine("portable"), use_lmm=True
    )


def load(code: bytes, symbol: str) -> int:
    """Map object code into the process for good, and return the address of `symbol`."""
    _linker().add_object_file(binding.ObjectFileRef.from_data(code))
    _linker().finalize_object()
    if not (address := _linker().get_function_address(symbol)):
        raise RuntimeError(f"the compiled code lacks {symbol}")
    return address
