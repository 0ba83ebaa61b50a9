import copy
import pickle
from collections.abc import MutableMapping

import numpy as np
import pytest

from torchshim import DDPLoggingData, ddp


def test_maps_are_live_views_in_key_order():
    data = DDPLoggingData({"b": "2"}, {"z": 1})
    strs, ints = data.strs_map, data.ints_map
    assert isinstance(ints, MutableMapping)
    data.ints_map["a"] = np.int64(2**63 - 1)
    data.strs_map = {"é\0": "x\0y", "a": ""}
    assert list(ints.items()) == [("a", 2**63 - 1), ("z", 1)]
    assert list(strs.items()) == [("a", ""), ("é\0", "x\0y")]
    assert ints.pop("z") == 1 and "z" not in data.ints_map and 5 not in ints
    with pytest.raises(KeyError):
        del ints["z"]
    data.close()
    assert ints == {"a": 2**63 - 1}


@pytest.mark.parametrize(
    "bad, error",
    [
        ({"b": "x"}, TypeError),
        ({"b": 1.0}, TypeError),
        ({1: 1}, TypeError),
        ({"b": 2**63}, OverflowError),
    ],
)
def test_a_failed_assignment_leaves_the_map_whole(bad, error):
    data = DDPLoggingData(ints_map={"kept": 1})
    with pytest.raises(error):
        data.ints_map = {"a": 1, **bad}
    with pytest.raises(error):
        data.ints_map.update({"a": 1, **bad})
    assert data.ints_map == {"kept": 1}


def test_assigning_a_view_of_itself():
    data = DDPLoggingData(ints_map={"a": 1})
    data.ints_map = data.ints_map
    assert data.ints_map == {"a": 1}


def test_round_trips_compare_by_value():
    data = DDPLoggingData({"backend_name": "gloo"}, {"rank": 3})
    assert data.to_dict() == {"strs_map": {"backend_name": "gloo"}, "ints_map": {"rank": 3}}
    flat = DDPLoggingData.from_dict({"backend_name": "gloo", "rank": 3})
    nested = DDPLoggingData.from_dict(data.to_dict())
    for twin in (flat, nested, pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        assert twin == data and twin.address != data.address
    flat.ints_map["rank"] = 4
    assert flat != data
    with pytest.raises(TypeError):
        hash(data)


def test_from_torch_needs_a_ddp_model():
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        DDPLoggingData.from_torch(object())


def test_a_snapshot_gives_any_key_as_stored():
    snapshot = ddp.Snapshot(DDPLoggingData({"dtypes": "float"}, {"new_key": -1}))
    assert [snapshot.raw(key) for key in ("dtypes", "new_key", "absent")] == ["float", -1, None]
