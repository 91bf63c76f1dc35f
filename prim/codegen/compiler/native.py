"""Emits code that reads records of words, and that calls C functions."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from prim.codegen.vector.control import loop
from prim.codegen.vector.emitter import I64, builder
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import Value, ValueLike, as_value
from prim.desc.data_type import DataType

WORD = VectorType(DataType.s64, 0)


def words_at(address: Value) -> Pointer:
    return Pointer.at(address, DataType.s64, WORD)


def read_record(record_type: Any, words: Pointer) -> Any:
    """A named tuple of the values there."""
    return record_type(*(words[index] for index in range(len(record_type._fields))))


def each_record(record_type: Any, words: Pointer, start: Value, end: Value) -> Iterator[Any]:
    for index in loop(start, end, len(record_type._fields)):
        yield read_record(record_type, words + index)


def call(address: Value, function_type: ir.FunctionType, *arguments: Any) -> Any:
    return builder().call(builder().inttoptr(address.ir, function_type.as_pointer()), arguments)


def call_on_words(address: Value, *arguments: ValueLike) -> Value:
    """Of a function that takes pointers or s64s, and gives one or nothing."""
    function_type = ir.FunctionType(I64, [I64] * len(arguments))
    return Value(call(address, function_type, *(as_value(each).ir for each in arguments)))
