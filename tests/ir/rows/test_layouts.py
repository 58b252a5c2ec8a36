import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fxsplit_backend.ir.rows.layouts import Index, layout_of, regrouped, size_of

SIZES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


def numbered(layout, index):
    """For each element, its number along the index."""
    factors = [factor for axis in layout for factor in axis]
    return np.indices(list(map(size_of, factors)))[factors.index(index)].ravel()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SIZES, st.data())
def test_a_reshape_keeps_each_element_in_its_row(shape, data):
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, (index := Index(data.draw(st.sampled_from([2, 4, 6])))).size)
    other, left = [], math.prod(shape)
    while left > 1:
        other.append(data.draw(st.sampled_from([n for n in range(2, left + 1) if left % n == 0])))
        left //= other[-1]
    before = layout_of(shape, {axis: [index]})
    if (after := regrouped(before, other)) is not None:
        assert [math.prod(map(size_of, axis)) for axis in after] == other
        assert (numbered(after, index) == numbered(before, index)).all()


def test_heads_join_the_batch_and_an_index_is_never_cut():
    texts, positions = Index(3), Index(4)
    layout = layout_of([3, 2, 4, 8], {0: [texts], 2: [positions]})
    assert regrouped(layout, [6, 4, 8]) == ((texts, 2), (positions,), (8,))
    assert regrouped(layout, [3, 4, 16]) is None
