"""ONNX's own test cases for its Attention operator, as far as their first output goes."""

import numpy as np
import pytest
from helpers import wide

import prim

onnx = pytest.importorskip("onnx")
_INPUTS = "query", "key", "value", "mask", "past_key", "past_value", "key_lengths"


def attend(query, key, value, mask=None, past_key=None, past_value=None, key_lengths=None, **node):
    is_flat = query.ndim == 3
    if is_flat:
        heads = node["q_num_heads"], node["kv_num_heads"], node["kv_num_heads"]
        query, key, value = (
            each.reshape(*each.shape[:2], count, -1).swapaxes(1, 2)
            for each, count in zip((query, key, value), heads, strict=True)
        )
    offset = 0 if key_lengths is None else None
    if past_key is not None:
        offset = past_key.shape[2]
        key, value = np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2)
    if mask is not None:  # a short mask hides the keys beyond it
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, key.shape[2] - mask.shape[-1])]
        mask = np.pad(mask, padding, constant_values=False if mask.dtype == bool else -np.inf)
    sides = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    dst = prim.attention(
        query,
        key,
        value,
        scale=node.get("scale"),
        mask=mask,
        causal=node.get("is_causal", 0),
        window=[None if side < 0 else side for side in sides],
        query_offset=offset,
        key_lengths=key_lengths,
        softcap=node.get("softcap") or None,
    )
    return dst.swapaxes(1, 2).reshape(len(dst), dst.shape[2], -1) if is_flat else dst


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    return [case for case in collect_testcases("Attention") if "expanded" not in case.name]


@pytest.mark.slow
def test_the_node_tests(cases, best):
    assert len(cases) >= 60
    for case in cases:
        (node,) = case.model.graph.node
        ((inputs, (expected, *_)),) = case.data_sets
        names = [name for name, given in zip(_INPUTS, node.input, strict=False) if given]
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        found = attend(**dict(zip(names, inputs, strict=True)), **attributes)
        tolerance = (
            1e-5 if expected.itemsize == 4 else 2e-3 if expected.dtype == np.float16 else 2e-2
        )
        np.testing.assert_allclose(
            wide(found), wide(expected), tolerance, tolerance, err_msg=case.name
        )
