"""Stand-ins for FBGEMM's LRU cache of offloaded rows, by the rules of its CUDA kernels.

The cache really holds rows. A missing flush, or an update through a slot that has since been given
to another row, therefore shows in the weights.
"""

import torch

from tests.simulated_gpu.simulation.operators import stand_in

MISSING = -1
#: FBGEMM locks the slots of a prefetched batch, so the cache may fill beside a lookup.
LOCKED_SLOTS = "locked cache slots"


def _linearize(a):
    """Number the rows of all cached tables in one series. Other tables' rows get its end."""
    firsts, end = a.cache_hash_size_cumsum[:-1], a.cache_hash_size_cumsum[-1]
    edges = a.offsets[:: (len(a.offsets) - 1) // len(firsts)]
    first = firsts.repeat_interleave(edges.diff())
    return torch.where(first >= 0, first + a.indices, end)


def _unique(a):
    unique = a.linear_indices.unique()
    padded = torch.full_like(a.linear_indices, a.max_indices)
    padded[: len(unique)] = unique
    return padded, torch.tensor([len(unique)], dtype=torch.int32), None


def _locations(a):
    rows, out = a.linear_cache_indices, a.lxu_cache_locations_output
    out = torch.empty_like(rows, dtype=torch.int32) if out is None else out
    count = len(rows) if a.num_uniq_cache_indices is None else int(a.num_uniq_cache_indices)
    slots = _slots(a.lxu_cache_state)
    out[:count] = torch.tensor([slots.get(row, MISSING) for row in rows[:count].tolist()])
    return out


def _populate(a):
    sets, ways = a.lxu_cache_state.shape
    held, used_at = a.lxu_cache_state.view(-1).numpy(), a.lru_state.view(-1).numpy()
    locks = a.lxu_cache_locking_counter.view(-1).numpy() if a.lock_cache_line else 0 * held
    slots = _slots(a.lxu_cache_state)
    rows = set(a.linear_cache_indices.tolist()) - {a.total_cache_hash_size}
    for slot in (slots[row] for row in rows if row in slots):
        locks[slot] += used_at[slot] != a.time_stamp
        used_at[slot] = a.time_stamp
    for row in sorted(rows - slots.keys()):
        own = range(row % sets * ways, (row % sets + 1) * ways)
        if free := [slot for slot in own if not locks[slot] and used_at[slot] != a.time_stamp]:
            slot = min(free, key=used_at.__getitem__)
            if held[slot] != MISSING:
                _write_back(a, a.weights, a.hash_size_cumsum, held[slot], slot)
            values = _home(a, a.weights, a.hash_size_cumsum, row)
            a.lxu_cache_weights[slot, : len(values)] = values
            held[slot], used_at[slot], locks[slot] = row, a.time_stamp, locks[slot] + 1


def _flush(a):
    for row, slot in _slots(a.lxu_cache_state).items():
        _write_back(a, a.uvm_weights, a.cache_hash_size_cumsum, row, slot)


def _unlock(a):
    slots = a.lxu_cache_locations[a.lxu_cache_locations != MISSING].unique().long()
    a.lxu_cache_locking_counter.view(-1)[slots] -= 1


def _slots(state):
    return {row: slot for slot, row in enumerate(state.view(-1).tolist()) if row != MISSING}


def _home(a, weights, firsts, row):
    """Return a row's place in the offloaded table."""
    table = int(a.cache_index_table_map[row])
    width = int(a.D_offsets[table + 1] - a.D_offsets[table])
    start = int(a.weights_offsets[table]) + (row - int(firsts[table])) * width
    return weights[start : start + width]


def _write_back(a, weights, firsts, row, slot):
    home = _home(a, weights, firsts, row)
    home.copy_(a.lxu_cache_weights[slot, : len(home)])


def install():
    stand_in("fbgemm::linearize_cache_indices", _linearize)
    stand_in("fbgemm::get_unique_indices", _unique)
    stand_in("fbgemm::lxu_cache_lookup", _locations)
    stand_in("fbgemm::lxu_cache_flush", _flush)
    stand_in("fbgemm::lxu_cache_locking_counter_decrement", _unlock)
    stand_in(
        "fbgemm::lru_cache_populate",
        _populate,
        also_writes=["weights"],
        guard=lambda named: LOCKED_SLOTS if named["lock_cache_line"] else None,
    )
