"""An emulated x86 CPU that shares this process's memory.

This folder holds all the quirks of bochscpu-python 0.4.0, so that version is pinned.
"""

import ctypes
import importlib
import mmap
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

import tile_emulator

_PAGE = 1 << 12
_GIGABYTE = 1 << 30
_ENTRIES = 512
_STACK_BYTES = 4 << 20
_PRESENT_AND_WRITABLE = 0x27
_HUGE = 0xC0
_CR4_VECTOR_STATE = 1 << 9 | 1 << 10 | 1 << 18
_XCR0_UP_TO_AVX512 = 0xE7
_UNDEFINED_INSTRUCTION = b"\x0f\x0b"
_AMX_OPCODE = re.compile(rb"\xc4..[\x49\x4b\x5c]", re.DOTALL)
_AMX_LENGTHS = 5, 6, 7, 9, 10
_REGISTERS = (
    "rax",
    "rcx",
    "rdx",
    "rbx",
    "rsp",
    "rbp",
    "rsi",
    "rdi",
    *(f"r{n}" for n in range(8, 16)),
)
_ARGUMENT_REGISTERS = "rdi", "rsi", "rdx", "rcx", "r8", "r9"

MODELS = {"skylake-avx512": 26, "sapphirerapids": 30}
"""LLVM's names of CPUs, each with its place in the emulator's list."""


def _import_bochs(model: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "glibc_names.so")
        source = Path(__file__).with_name("glibc_names.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    bochs = importlib.import_module("bochscpu")
    for module in ("cpu", "memory"):
        importlib.import_module(f"bochscpu.{module}")
    # Its default CPU lacks BF16, and only a C++ symbol reaches that setting.
    native = ctypes.CDLL(bochs._bochscpu.__file__)
    native.sim_get_param_enum.restype = ctypes.c_void_p
    setting = ctypes.c_void_p(native.sim_get_param_enum(b"cpu.model"))
    native._ZN15bx_param_enum_c3setEl(setting, ctypes.c_long(MODELS[model]))
    return bochs


def exit_without_teardown(status: int) -> NoReturn:
    """The emulator crashes when the interpreter shuts down."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _emulate_amx(cpu: Any, end: int) -> bool:
    """This build lacks AMX, and stops after such an instruction. False if it was another."""
    for start in (end - length for length in _AMX_LENGTHS):
        if _AMX_OPCODE.match(ctypes.string_at(start, 4)):
            registers = (ctypes.c_uint64 * 16)(*(getattr(cpu, name) for name in _REGISTERS))
            cpu.rip = tile_emulator.library.amx_step(start, registers)
            return True
    return False


class Machine:
    """A virtual address means the same in it as in this process, once `share` has mapped it.

    Its physical memory is too small for that, so each shared gigabyte gets the next free physical
    one. The first holds the page tables.
    """

    def __init__(self, model: str) -> None:
        self._bochs = _import_bochs(model)
        self._lock = threading.Lock()
        self._areas: list[mmap.mmap] = []
        # The first four hold the page tables, and the interrupt controller, which hides a page.
        self._gigabytes: list[int | None] = [None] * 4
        self._table_count = 0
        self._directories: dict[int, Any] = {}
        self._root = self._new_table()
        self._session = self._bochs.Session()
        self._session.missing_page_handler = self._supply_page
        self._hook = self._bochs.Hook()
        self._hook.exception = self._stop
        self._state = self._long_mode()
        # A function returns to an undefined instruction, whose exception ends the run.
        self._return_address = self._allocate(_STACK_BYTES)
        ctypes.memmove(self._return_address, _UNDEFINED_INSTRUCTION, 2)
        self._stack_top = self._return_address + _STACK_BYTES - 8
        ctypes.c_uint64.from_address(self._stack_top).value = self._return_address
        self.share(self._return_address, _STACK_BYTES)

    def share(self, address: int, size: int = _PAGE) -> None:
        margin = 1 << 20  # for the constants beside some code, and for prefetches
        for number in range(
            (address - margin) // _GIGABYTE, (address + size + margin) // _GIGABYTE + 1
        ):
            if number not in self._gigabytes:
                self._map(number)

    def call(self, function: int, *arguments: int) -> int:
        """Run native code with some integer arguments, and give its signed integer result."""
        with self._lock:
            self._state.rip = function
            self._state.rsp = self._stack_top
            for register, argument in zip(_ARGUMENT_REGISTERS, arguments, strict=False):
                setattr(self._state, register, argument)
            self._session.cpu.state = self._state
            exception, stopped_at, result = self._run()
            returned = self._return_address + len(_UNDEFINED_INSTRUCTION)
            while stopped_at != returned and _emulate_amx(self._session.cpu, stopped_at):
                exception, stopped_at, result = self._run()
        if stopped_at != returned:
            raise RuntimeError(f"the emulated CPU raised exception {exception} at {stopped_at:#x}")
        return ctypes.c_int64(result).value

    def _run(self) -> tuple[int, int, int]:
        self._ending = None
        self._session.run([self._hook])
        return self._ending

    def _stop(self, session: Any, _cpu: int, exception: Any, _error_code: int) -> None:
        self._ending = self._ending or (int(exception), session.cpu.rip, session.cpu.rax)
        session.stop()

    def _allocate(self, size: int) -> int:
        self._areas.append(mmap.mmap(-1, size))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._areas[-1]))

    def _new_table(self) -> Any:
        """It lies in the next physical page."""
        address = self._allocate(_PAGE)
        self._table_count += 1
        self._bochs.memory.page_insert(self._table_count * _PAGE, address)
        return (ctypes.c_uint64 * _ENTRIES).from_address(address)

    def _map(self, gigabyte: int) -> None:
        directory, entry = divmod(gigabyte, _ENTRIES)
        if directory not in self._directories:
            self._directories[directory] = self._new_table()
            self._root[directory] = self._table_count * _PAGE | _PRESENT_AND_WRITABLE
        physical = len(self._gigabytes) * _GIGABYTE
        self._directories[directory][entry] = physical | _PRESENT_AND_WRITABLE | _HUGE
        self._gigabytes.append(gigabyte)

    def _supply_page(self, physical: int) -> None:
        page = physical & -_PAGE
        place, offset = divmod(page, _GIGABYTE)
        self._bochs.memory.page_insert(page, self._gigabytes[place] * _GIGABYTE + offset)

    def _long_mode(self) -> Any:
        state = self._bochs.State()
        self._bochs.cpu.set_long_mode(state)
        state.cr3 = _PAGE  # the root table came first
        state.cr4 |= _CR4_VECTOR_STATE
        state.xcr0 = _XCR0_UP_TO_AVX512
        state.rflags = 2
        state.mxcsr = 0x1F80
        state.mxcsr_mask = 0xFFFF
        state.cs = self._flat_segment(selector=0x33, attributes=0x22FB)
        for name in ("ds", "es", "fs", "gs", "ss"):
            setattr(state, name, self._flat_segment(selector=0x2B, attributes=0xCF3))
        return state

    def _flat_segment(self, selector: int, attributes: int) -> Any:
        segment = self._bochs.Segment()
        segment.present = True
        segment.selector = selector
        segment.base = 0
        segment.limit = 2**32 - 1
        segment.attr = attributes
        return segment
