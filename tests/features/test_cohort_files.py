import json

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import safetensors.torch
import scipy.sparse
import torch

from dgpath import InputError
from dgpath.features.files.cohort_files import as_bags, read_cohort_features
from dgpath.features.files.encoders import encoder_of
from dgpath.features.files.reading import FeatureFiles

X = np.arange(1, 37, dtype=np.float32).reshape(3, 12)
IDS = ["007", "b", "Zürich 3"]
BAGS = [X[:2], X[2:], X]
TEXT = h5py.string_dtype()


def hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def anndata(path, matrix=X, at="X", names=IDS, **others):
    """In the layout that anndata's documentation gives."""
    with h5py.File(path, "w") as file:
        if scipy.sparse.issparse(matrix):
            group = file.create_group(at)
            group.update({"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr})
            group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
        else:
            file[at] = matrix
        file["obs/_index"] = np.array(names, TEXT)
        file["obs"].attrs["_index"] = "_index"
        file["obs/label/categories"], file["obs/label/codes"] = np.array(["x", "y"], TEXT), [0, 1, 0]
        file.update(others)


def wide_table():
    table = pd.DataFrame(X).add_prefix("feat_")
    return table[sorted(table)].assign(age=[61.5, 70, 48], label=["x", "y", "x"])


WITH_IDS = {
    "named.npz": lambda path: np.savez(path, X=X, slide_ids=IDS, y=[0.5, 1, 2]),
    "unnamed.npz": lambda path: np.savez_compressed(path, X, IDS),
    "keyed.npz": lambda path: np.savez(path, **dict(zip(IDS, X, strict=True))),
    "named.h5": lambda path: hdf5(path, feats=X, names=np.array([each.encode() for each in IDS])),
    "named.pt": lambda path: torch.save({"embeddings": torch.tensor(X), "ids": np.array(IDS, object)}, path),
    "pair.pt": lambda path: torch.save((torch.tensor(X).bfloat16(), IDS), path),
    "keyed.pt": lambda path: torch.save(dict(zip(IDS, torch.tensor(X)[:, None], strict=True)), path),
    "named.safetensors": lambda path: safetensors.numpy.save_file({"z": X}, path, {"ids": json.dumps(IDS)}),
    "dense.h5ad": lambda path: anndata(path, **{"obsm/X_umap": X[:, :2]}),
    "sparse.h5ad": lambda path: anndata(path, scipy.sparse.csc_matrix(X)),
    "obsm.h5ad": lambda path: anndata(path, at="obsm/X_titan"),
    "wide.parquet": lambda path: wide_table().set_axis(IDS).to_parquet(path),
    "lists.parquet": lambda path: pd.DataFrame({"slide": IDS, "vector": list(X), "age": 1.5}).to_parquet(
        path
    ),
}
WITHOUT_IDS = {
    "plain.npy": lambda path: np.save(path, X.astype(np.float64)),
    "labels.npz": lambda path: np.savez(path, features=X, labels=["x", "y", "x"]),
    "plain.pt": lambda path: torch.save(torch.tensor(X), path),
    "counted.h5ad": lambda path: anndata(path, names=["0", "1", "2"]),
    "counted.parquet": lambda path: wide_table().to_parquet(path),
}


@pytest.mark.parametrize("name", [*WITH_IDS, *WITHOUT_IDS])
def test_every_container_gives_the_same_rows_and_ids(name, tmp_path):
    (WITH_IDS | WITHOUT_IDS)[name](tmp_path / name)
    bags, ids, *_ = read_cohort_features(tmp_path / name)
    np.testing.assert_array_equal(np.stack(bags), X[:, None], strict=True)
    assert list(ids.values()) == ([IDS] if name in WITH_IDS else [])


def test_bags_come_by_name_or_in_order(tmp_path):
    hdf5(tmp_path / "groups.h5", **{f"s{at}/features": bag for at, bag in enumerate(BAGS)}, encoder="uni2")
    torch.save([torch.tensor(bag) for bag in BAGS], tmp_path / "list.pt")
    np.savez(tmp_path / "list.npz", *BAGS)
    np.save(tmp_path / "padded.npy", [np.pad(bag, [(0, 3 - len(bag)), (0, 0)]) for bag in BAGS])
    pd.DataFrame({"features": [bag.tolist() for bag in BAGS]}).to_parquet(tmp_path / "nested.parquet")
    for path in tmp_path.glob("*.*"):
        assert [bag.tolist() for bag in read_cohort_features(path).bags] == [bag.tolist() for bag in BAGS]
    assert read_cohort_features(tmp_path / "groups.h5")[1:4] == ({"key": ["s0", "s1", "s2"]}, {}, "uni2")


def test_the_likeliest_ids_come_first(tmp_path):
    np.savez(tmp_path / "a.npz", features=X, notes=["p", "q", "r"], patient=[1, 1, 2], slide=IDS)
    assert list(read_cohort_features(tmp_path / "a.npz").ids) == ["slide", "patient", "notes"]


def test_untitled_ids_with_a_repeat_are_still_ids(tmp_path):
    ids = [f"s{min(row, 10)}" for row in range(12)]
    np.savez(tmp_path / "a.npz", X.T, ids)
    assert read_cohort_features(tmp_path / "a.npz").ids == {"arr_1": ids}


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npz", lambda path: np.savez(path, X=np.where(X == 14, np.nan, X), ids=IDS), r"\(b\) holds NaN"),
        ("a.npz", lambda path: np.savez(path, X=X, ids=IDS[:2]), "3 rows of features, but 2 in 'ids'"),
        ("a.npz", lambda path: np.savez(path, X=X, ids=np.array(IDS, object)), "'ids' holds pickled"),
        ("a.npz", lambda path: np.savez(path, uni=X, conch=X, ids=IDS), "several arrays .uni, conch"),
        ("a.npy", lambda path: np.save(path, X[0]), "a vector"),
        ("a.h5ad", lambda path: anndata(path, **{"obsm/X_uni": X}), "several matrices"),
        ("a.parquet", lambda path: pd.DataFrame({"a": [1.0]}).to_parquet(path), "--feature-columns"),
        ("a.h5", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        ("a.safetensors", lambda path: path.write_bytes(safetensors.numpy.save({"x": X})[:-4]), "truncated"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_by_name(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_cohort_features(tmp_path / name)


def test_arrays_in_python_are_checked_alike():
    for given in (pd.DataFrame(X), torch.tensor(X, requires_grad=True), X.tolist(), pd.Series(list(X))):
        np.testing.assert_array_equal(np.concatenate(as_bags(given)), X)
    for given, message in [
        ([X, X[:, :2]], "row 1 is 2 wide"),
        (wide_table(), "not all numbers"),
        ([], "no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            as_bags(given)


def test_a_bag_comes_as_safetensors_or_anndata(tmp_path):
    corners = np.array([[0, 0], [8, 0], [16, 0]])
    safetensors.numpy.save_file(
        {"coords": corners, "feats": X}, tmp_path / "a.safetensors", {"encoder": "uni"}
    )
    safetensors.torch.save_file({"tiles": torch.tensor(X).bfloat16()}, tmp_path / "b.safetensors")
    anndata(tmp_path / "c.h5ad")
    anndata(tmp_path / "d.h5ad", at="obsm/features", X=-X)
    files = FeatureFiles(paths := sorted(tmp_path.glob("*.*")))
    np.testing.assert_array_equal([files.whole(item) for item in range(4)], [X] * 4)
    assert (files.coords(0).xy.tolist(), files.coords(0).side) == (corners.tolist(), 8)
    assert encoder_of(paths) == "uni"


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f8"])
def test_rows_drawn_from_large_files_are_the_stored_ones(dtype, tmp_path):
    rng = np.random.default_rng(0)
    stored = rng.normal(size=(2, 3000, 256)).astype(dtype)
    np.savez(tmp_path / "a.npz", stored[0])
    hdf5(tmp_path / "b.h5", features=stored[1])
    files = FeatureFiles([tmp_path / "a.npz", tmp_path / "b.h5"])
    items, offsets = np.repeat([1, 0], 600), rng.integers(3000, size=1200)
    for rows in (offsets, np.sort(offsets)):
        np.testing.assert_array_equal(files.read(items, rows), stored[items, rows].astype(np.float32))
