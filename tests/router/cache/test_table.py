from hypothesis import given, settings
from hypothesis import strategies as st

from epd_proxy.cache.table import HashMap

# A table for no entries has 65 slots: these keys collide, and wrap round its start.
KEYS = [65 * lap + slot for lap in range(1, 9) for slot in (0, 1, 2, 30, 63, 64)]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.integers(0, 2)), min_size=30, max_size=150))
def test_it_behaves_as_a_dict_through_collisions_and_removals(steps):
    table, model = HashMap(0), {}
    for key, value in steps:
        if value:
            table.add(key, key + value)
            model[key] = key + value
        else:
            assert table.pop(key) == model.pop(key, 0)
    assert {key: table.get(key) for key in KEYS if key in table} == model
    assert table.count == len(model)
