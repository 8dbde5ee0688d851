"""Checking a column's values together gives the same answer as checking each."""

from hypothesis import given
from hypothesis import strategies as st

from transfer_queue.protocol.values import are_plain, is_plain

TEXTS = st.sampled_from(["", "text", "é", "\ud800"])
INTEGERS = st.sampled_from([0, -(2**63), -(2**63) - 1, 2**64 - 1, 2**64])
LEAVES = TEXTS | INTEGERS | st.sampled_from([None, 0.5, b"", (1,)])
KINDS = [
    TEXTS,
    INTEGERS,
    LEAVES,
    st.lists(INTEGERS, max_size=3),
    st.dictionaries(LEAVES, LEAVES, max_size=2),
    st.lists(st.dictionaries(TEXTS, st.lists(LEAVES, max_size=1), max_size=2), max_size=2),
]


@given(st.one_of(st.tuples(kind, kind) for kind in KINDS))
def test_one_odd_value_among_many_is_noticed(pair):
    usual, odd = pair
    assert are_plain([usual] * 20 + [odd]) == (is_plain(usual) and is_plain(odd))


def test_lists_that_contain_themselves_are_not_plain():
    looped = []
    looped += [looped] * 20
    assert not are_plain(looped)
