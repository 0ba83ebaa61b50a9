"""Named columns, and tables as people have them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from loading import plain
from torch.utils import data

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("error")
GRID = np.arange(24, dtype=np.float32).reshape(6, 4)
NUMBERS = {"a": GRID[:, 0].copy(), "b": np.arange(6, dtype=np.int16), "c": GRID[:, 1] > 7}


def whole(table):
    (batch,) = ts.make_data_loader(table, 99, shuffle=False)
    dataset = ts.TensorDataset.from_table(table)
    for loader in (ts.DataLoader(table, 99), data.DataLoader(dataset, 99), [dataset[:]]):
        assert plain(list(loader)) == plain([batch])
    return batch


def chunked(table):
    return pa.concat_tables([table.slice(0, 2), table.slice(2, 0), table.slice(2)])


@pytest.mark.parametrize(
    "table",
    [
        NUMBERS,
        {"a": torch.tensor(NUMBERS["a"]), "b": pa.array(NUMBERS["b"]), "c": NUMBERS["c"].tolist()},
        {**NUMBERS, "b": NUMBERS["b"].astype(">i2")},
        pd.DataFrame(NUMBERS, index=list("fedcba")),
        pd.DataFrame(NUMBERS).astype({"a": "Float32", "b": "Int16", "c": "boolean"}),
        pd.DataFrame(NUMBERS).astype({"b": "category", "c": object}),
        pa.table(NUMBERS).to_pandas(types_mapper=pd.ArrowDtype),
        pa.table(NUMBERS),
        pa.record_batch(NUMBERS),
        chunked(pa.table(NUMBERS)),
        pa.table({name: np.tile(column, 2) for name, column in NUMBERS.items()}).slice(6),
        pa.table({**NUMBERS, "b": pa.array(NUMBERS["b"]).dictionary_encode()}),
    ],
    ids=lambda table: type(table).__name__,
)
def test_every_form_of_a_table_gives_the_same_tensors(table):
    assert plain(whole(table)) == plain({k: torch.tensor(v) for k, v in NUMBERS.items()})


def test_our_own_tensors_in_a_table():
    assert plain(whole({"x": ts.Tensor(GRID)})) == plain({"x": torch.tensor(GRID)})


def test_cells_of_several_numbers_become_dimensions():
    cube = GRID.reshape(6, 2, 2)
    columns = [
        (pa.array(list(GRID)), GRID),
        (pa.FixedSizeListArray.from_arrays(pa.array(GRID.ravel()), 4), GRID),
        (pa.array(cube.tolist(), pa.large_list(pa.list_(pa.float32()))), cube),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(cube), cube),
    ]
    for column, expected in columns:
        assert plain(whole(pa.table({"x": column}).slice(1))["x"]) == plain(
            torch.tensor(expected[1:])
        )
    assert plain(whole(pd.DataFrame({0: list(GRID)}))) == plain({0: torch.tensor(GRID)})


def test_plain_numbers_are_not_copied():
    grid, flat = GRID.copy(), GRID.ravel().copy()
    tables = [
        {"x": grid[:, 1]},
        pd.DataFrame(grid, columns=list("wxyz"), copy=False),
        pa.table({"x": pa.array(flat)}),
        pa.table({"x": pa.FixedSizeListArray.from_arrays(pa.array(flat), 4)}),
    ]
    loaders = [ts.make_data_loader(table, 99) for table in tables]
    grid[:] = flat[:] = -1
    assert all((batch["x"] == -1).all() for (batch,) in loaders)


@pytest.mark.parametrize(
    ("column", "error", "cause"),
    [
        (["a", "b"], TypeError, "strings"),
        ([b"a", b"b"], TypeError, "strings|binary"),
        ([1, None], ValueError, "1 null value:"),
        ([1.5, None], ValueError, "null"),
        (["a", None], ValueError, "null"),
        ([[1, 2], None], ValueError, "null"),
        ([[1, 2], [3, None]], ValueError, "null"),
        ([[1, 2], [3]], ValueError, "different shapes"),
        ([{"a": 1}, {"a": 2}], TypeError, "dict|struct"),
        (np.array([1, 2], "datetime64[s]"), TypeError, "time"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "null"),
    ],
)
@pytest.mark.parametrize("form", [dict, pd.DataFrame, pa.table])
def test_a_column_that_no_tensor_can_hold_is_refused_by_name(form, column, error, cause):
    with pytest.raises(error, match=f"column 'the\\\\x1bone' .*({cause})"):
        ts.make_data_loader(form({"fine": [1, 2], "the\x1bone": column}), 1)


def test_other_faults_of_a_table():
    with pytest.raises(ValueError, match="two columns named 'a'"):
        ts.TensorDataset.from_table(pd.DataFrame(GRID, columns=list("abca")))
    with pytest.raises(ValueError, match="{'a': 2, 'b': 1}"):
        ts.TensorDataset.from_table({"a": [1, 2], "b": [1]})
    with pytest.raises(TypeError, match="column 'city' holds strings"):
        ts.TensorDataset.from_table(pd.DataFrame({"city": pd.Categorical(["x", "y"])}))
    with pytest.raises(TypeError, match="column 'name'"):
        ts.TensorDataset(name=np.array(["x"]))
    for wrong in (GRID, {"a": 1}):
        with pytest.raises(TypeError):
            ts.TensorDataset.from_table(wrong)
    with pytest.raises(TypeError, match="from_table"):
        ts.TensorDataset(NUMBERS)
    with pytest.raises(TypeError, match="all columns"):
        ts.TensorDataset(GRID, y=GRID)


def test_a_table_that_was_taken_for_rows_names_the_way_out():
    dataset = ts.TensorDataset.from_table(NUMBERS)
    assert len(list(ts.DataLoader(NUMBERS, sampler=data.DistributedSampler(dataset, 2, 0)))) == 3
    with pytest.raises(TypeError, match="from_table"):
        ts.DataLoader(NUMBERS, sampler=data.DistributedSampler(NUMBERS, 2, 0))
    for make in (ts.DataLoader, ts.make_data_loader):
        with pytest.raises(TypeError, match="from_table"):
            make(data.random_split(pd.DataFrame(NUMBERS), [3, 3])[0], 2)
    with pytest.raises(TypeError, match="column 'x' .*to_numpy"):
        ts.TensorDataset.from_table({"x": pd.DataFrame(NUMBERS)})
    with pytest.raises(ValueError, match="column 'id' .*too large"):
        ts.TensorDataset.from_table({"id": [2**63 + 1, 1]})


def test_a_dict_of_examples_is_still_a_dataset():
    assert next(iter(ts.make_data_loader({0: 5, 1: 6}, 2, shuffle=False))).tolist() == [5, 6]
    assert next(iter(ts.DataLoader({"a": 5, "b": 6}, 2, sampler="ba"))).tolist() == [6, 5]


def test_a_mapping_that_takes_row_numbers_is_a_dataset_and_an_npz_file_a_table(tmp_path):
    class Rows(dict):
        def __getitem__(self, row):
            return row

    assert next(iter(ts.DataLoader(Rows(a=1, b=2), 2))).tolist() == [0, 1]
    np.savez(tmp_path / "numbers.npz", **NUMBERS)
    with np.load(tmp_path / "numbers.npz") as file:
        assert plain(whole(file)) == plain(whole(NUMBERS))


def test_named_columns_keep_their_kinds():
    dataset = ts.TensorDataset(self=GRID, y=torch.arange(6))
    ((batch, mask),) = ts.make_data_loader(dataset, 6, shuffle=False, with_mask=True)
    assert [type(part) for part in (*batch.values(), mask)] == [np.ndarray, *[torch.Tensor] * 2]
    assert list(batch) == list(dataset[0]) == ["self", "y"] and (batch["self"] == GRID).all()


@pytest.mark.parametrize(
    "index",
    [
        slice(1, None, 2),
        slice(None, None, -2),
        slice(4, 2),
        [5, -1, 0],
        [],
        range(2),
        np.array([1], np.uint8),
        torch.tensor([3]),
        torch.tensor(3),
        GRID[:, 0] > 9,
    ],
    ids=str,
)
def test_slices_and_index_lists_select_as_in_numpy(index):
    expected = GRID[index.numpy() if torch.is_tensor(index) else index]
    parts = ts.TensorDataset(GRID, torch.tensor(GRID), ts.Tensor(GRID))[index]
    assert [type(part) for part in parts] == [np.ndarray, torch.Tensor, ts.Tensor]
    assert all(np.array_equal(part, expected) for part in parts)


def test_wrong_index_lists():
    dataset = ts.TensorDataset(torch.ones(3))
    for index, error in [
        ([3], IndexError),
        ([True], IndexError),
        ([0.5], TypeError),
        ("a", TypeError),
    ]:
        with pytest.raises(error):
            dataset[index]
