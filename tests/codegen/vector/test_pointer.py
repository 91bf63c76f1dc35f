"""A pointer reads and writes the elements that it is asked for, and no others."""

import numpy as np
import pytest
from helpers import slow
from numpy.testing import assert_array_equal

import prim
from prim.codegen.vector.widths import vector_lanes
from prim.kernel import Kernel, Pointer, Var, parallel, sum_lanes, sweep

TYPES = "f32", "f64", "bf16", "f16", "f8_e4m3", "f8_e5m2", "s8", "u8", "s32", "s64", "bool"
GUARD = 0xA5
MARGIN = 16
PITCH = 2 * MARGIN + 4 * 16
VALUES = np.float32(np.arange(PITCH) % 13 + 1)  # every type holds them exactly


def run(kernel, tier, options, *arrays, tasks=1, **values):
    parallel(kernel.compile(tier, *options), tasks, threads=1, work=0, **values)(*arrays)


def guarded(rows, data_type):
    dtype = prim.DataType(data_type).numpy
    return np.full((rows, PITCH * dtype.itemsize), GUARD, np.uint8).view(dtype)


def assert_holds_only(got, counts, data_type):
    expected = guarded(len(counts), data_type)
    for row, count in zip(expected, counts, strict=True):
        row[MARGIN : MARGIN + count] = VALUES[:count]
    assert_array_equal(got.view(np.uint8), expected.view(np.uint8))


def lanes_of(engine, real="f32"):
    return vector_lanes(engine.isa, prim.DataType(real))


@Kernel
def store_literal_counts(frame, real, data_types, counts):
    vector = frame.vector(real)
    x = frame.array(0, "f32", vector).load()
    for position, data_type in enumerate(data_types, 1):
        dst = frame.array(position, data_type, vector)
        for row, count in enumerate(counts):
            dst.store(row * PITCH + MARGIN, x, count)


def check_literal_counts(engine, real, data_types, counts):
    outputs = [guarded(len(counts), data_type) for data_type in data_types]
    run(store_literal_counts, engine.isa, (real, data_types, counts), VALUES, *outputs)
    for got, data_type in zip(outputs, data_types, strict=True):
        assert_holds_only(got, np.clip(counts, 0, lanes_of(engine, real)), data_type)


def test_a_literal_count_of_one(any_engine):
    check_literal_counts(any_engine, "f32", ("bf16", "u8", "s8"), (1,))


@pytest.mark.slow
@pytest.mark.parametrize("real", ["f32", "f64"])
def test_every_literal_count(any_engine, real):
    check_literal_counts(any_engine, real, TYPES, tuple(range(-1, lanes_of(any_engine, real) + 2)))


@Kernel
def copy_run_time_counts(frame, data_types, parts):
    vector = frame.vector()
    for row in frame.tasks():
        count = frame.table("counts")[row]
        x = frame.array(0, "f32", vector).load(0, count, fill=-1, parts=parts)
        frame.array(1, "f32", vector).store(row * parts * vector.lanes, x)
        for position, data_type in enumerate(data_types, 2):
            frame.array(position, data_type, vector).store(row * PITCH + MARGIN, x, count)


@pytest.mark.parametrize(("data_types", "parts"), [(("u8",), 4), slow(TYPES, 1)])
def test_every_run_time_count(any_engine, data_types, parts):
    most = parts * lanes_of(any_engine)
    counts = [*range(-1, most + 2), 1000, 2**32 + 1, 1 - 2**32, -(2**63)]
    loaded = np.zeros((len(counts), most), np.float32)
    outputs = [guarded(len(counts), data_type) for data_type in data_types]
    arguments = any_engine.isa, (data_types, parts), VALUES, loaded, *outputs
    run(copy_run_time_counts, *arguments, tasks=len(counts), counts=counts)
    counts = np.clip(counts, 0, most)
    assert_array_equal(loaded, np.where(np.arange(most) < counts[:, None], VALUES[:most], -1))
    for got, data_type in zip(outputs, data_types, strict=True):
        assert_holds_only(got, counts, data_type)


@Kernel
def sweep_known_lengths(frame, lengths):
    vector = frame.vector()
    for row, length in enumerate(lengths):
        dst = frame.array(1, "s8", vector) + (row * PITCH + MARGIN)
        for index, count in sweep(vector, Var(length).value):
            dst.store(index, frame.array(0, "f32", vector).load(index, count), count)


def test_a_sweep_whose_length_the_compiler_can_work_out(engine):
    got = guarded(4, "s8")
    run(sweep_known_lengths, engine.isa, [(1, 17, 0, -3)], VALUES, got)
    assert_holds_only(got, (1, 17, 0, 0), "s8")


@Kernel
def sum_each_row(frame):
    vector = frame.vector()
    for row in frame.tasks():
        x = frame.array(0, "f32", vector).load(3 * row, 3)
        frame.array(1, "bf16", vector)[row] = sum_lanes(x).lane(0)


def test_one_value_for_each_row(engine):
    got = np.full(PITCH, -1, prim.DataType.bf16.numpy)
    run(sum_each_row, engine.isa, (), VALUES, got, tasks=3)
    assert got.tolist() == [6, 15, 24] + [-1] * (PITCH - 3)


@Kernel
def add_to_the_stack(frame, size):
    vector = frame.vector()
    room = Pointer.stack(vector, size)
    data = frame.array(0, "f32", vector)
    for _ in frame.tasks():
        for index, count in sweep(vector, size):
            room.store(index, room.load(index, count) + data.load(index, count), count)
    for index, count in sweep(vector, size):
        data.store(index, room.load(index, count), count)


@pytest.mark.parametrize("size", [7, 32771])
def test_room_on_the_stack_is_zeroed_once_for_each_call(engine, size):
    data = np.arange(size, dtype=np.float32)
    for _ in range(2):
        run(add_to_the_stack, engine.isa, [size], data, tasks=3)
    assert_array_equal(data, 9 * np.arange(size))
    assert add_to_the_stack.assembly(engine.isa, size).count("\n") < 500
