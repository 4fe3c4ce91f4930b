"""Both comparisons of references, against a plain statement of what they compare."""

import gc
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl.compiler.state.references import NativeReferences, PythonReferences

POOL = [object() for _ in range(3)]
ITEMS, NAMES = st.sampled_from(POOL), st.sampled_from("abc")
PLACES = ["list", "dict", "cell", "keyed", "sized", "entry", "others"]


def twin(holders, keyed, sized, entries, others):
    return (
        [list(map(id, gc.get_referents(holder))) for holder in (*holders, others)],
        [list(map(id, table)) for table in keyed],
        [len(table) for table in sized],
        [id(table[key]) if key in table else None for table, key in entries],
    )


@pytest.mark.parametrize("kind", [NativeReferences, PythonReferences])
@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.dictionaries(NAMES, ITEMS),
    st.lists(st.tuples(st.sampled_from(PLACES), NAMES, ITEMS, st.booleans()), max_size=4),
)
def test_comparison_sees_just_the_changes(kind, start, edits):
    places = {place: dict(start) for place in PLACES}
    items, cell = list(start.values()), types.CellType(POOL[0])
    watched = [items, places["dict"], cell], [places["keyed"]], [places["sized"]]
    watched += ([(places["entry"], "a")],)
    others = tuple(start.values())
    references, before = kind(*watched, others), twin(*watched, others)
    for place, name, item, removes in edits:
        if removes:
            places[place].pop(name, None)
        else:
            places[place][name] = item
        items[:] = places["list"].values()
        if place == "cell":
            cell.cell_contents = item
        others = tuple(places["others"].values())
        assert bool(references.differ(others)) == (twin(*watched, others) != before)
