import errno
import json

import h5py
import numpy as np
import openslide
import pandas as pd
import pytest
import torch
from filelock import FileLock

from dgpath import InputError, PatchStore, embed, load_cohort, option
from dgpath.features.embed.feature_file import Header, write_features
from dgpath.features.encoding.encoder import FrozenEncoder, PatchEncoder
from dgpath.features.files.encoders import encoder_of, same_encoder
from dgpath.features.files.reading import FeatureFiles
from dgpath_plugins.backbones.cnn3 import ThreeLayerCNN
from slide_files import SECTION_CELLS, glass, restate, sample_every_slide, section, write_slide

QUICK = {"backbone": "cnn3", "weights": "none", "size": 64, "precision": "fp32", "quiet": True}
FLAGS = ["--backbone", "cnn3", "--weights", "none", "--size", 64]


@pytest.fixture
def slides(tmp_path):
    for seed, name in enumerate("ab"):
        write_slide(tmp_path / "slides" / f"{name}.svs", section(seed=seed))
    return tmp_path / "slides"


@pytest.fixture
def embedded(monkeypatch):
    """How many slides have passed through the encoder."""
    calls, features = [], PatchEncoder.features
    monkeypatch.setattr(PatchEncoder, "features", lambda *given: calls.append(1) or features(*given))
    return calls


def read(path):
    with h5py.File(path) as file:
        return (
            file["features"][:],
            file["coords"][:],
            {**file.attrs, **file["features"].attrs, **file["coords"].attrs},
        )


def patches_at(slide, coords, side):
    with openslide.OpenSlide(slide) as opened:
        return [opened.read_region(tuple(xy), 0, (side, side)).convert("RGB") for xy in coords.tolist()]


def test_each_row_holds_the_features_of_the_pixels_at_its_coordinates(slides, tmp_path):
    result = embed(slides, tmp_path / "out", batch_size=5, **QUICK)[0]
    features, coords, attributes = read(result.features)
    assert set(map(tuple, coords.tolist())) == SECTION_CELLS
    backbone = ThreeLayerCNN()
    pixels = (np.stack(patches_at(slides / "a.svs", coords, 64)) / 255 - backbone.mean) / backbone.std
    expected = FrozenEncoder(backbone, 64, None, bfloat16=False)(
        torch.tensor(pixels).float().permute(0, 3, 1, 2)
    )
    np.testing.assert_allclose(features, expected, atol=1e-3)
    assert (attributes["encoder"], attributes["mpp"], attributes["patch_size_level0"]) == ("cnn3", 0.5, 64)
    assert not list(tmp_path.glob("out/*/"))


def test_dinov2_agrees_with_transformers_own_processor_and_model(real_data, tmp_path):
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name).eval()
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face Hub")
    slide = real_data / "slides/CMU-1-Small-Region.svs"
    (result,) = embed(slide, tmp_path, backbone=f"hf:{name}", size=224, max_patches=2, precision="fp32")
    features, coords, _ = read(result.features)
    with torch.no_grad():
        expected = model(**processor(patches_at(slide, coords, 224), return_tensors="pt")).pooler_output
    assert torch.cosine_similarity(torch.tensor(features), expected).min() > 0.999


def test_bench_takes_the_manifest_as_it_is_with_its_ids_and_covariates(slides, tmp_path):
    table = {
        "file": ["slides/a.svs", "slides/b.svs"],
        "slide": ["007", "=1/2"],
        "diagnosis": ["x", "y"],
        "hospital": ["NA", "east"],
        "patient": ["1e5", "p2"],
        "age": ["61", ""],
        "label": ["old", "new"],
    }
    pd.DataFrame(table).to_csv(tmp_path / "cohort.csv", index=False)
    columns = {"path_column": "file", "label_column": "diagnosis", "site_column": "hospital"}
    embed(tmp_path / "cohort.csv", tmp_path / "out", **columns, **QUICK)
    cohort = load_cohort((tmp_path / "out").rename(tmp_path / "moved") / "manifest.csv")
    assert cohort.kind == "features"
    found = {
        name: list(cohort.column(name))
        for name in ("slide", "label", "site", "patient", "age", "table_label")
    }
    assert list(found.values()) == list(table.values())[1:]
    assert list(cohort.column("slide_path")) == [str(tmp_path / file) for file in table["file"]]


def test_site_and_class_folders_fill_the_manifest(tmp_path):
    for seed, name in enumerate(["east/x/a", "west/y/b"]):
        write_slide(tmp_path / f"slides/{name}.svs", section(seed=seed))
    embed(tmp_path / "slides", tmp_path / "out", **QUICK)
    assert load_cohort(tmp_path / "out").items[["site", "label"]].to_numpy().tolist() == [
        ["east", "x"],
        ["west", "y"],
    ]


def test_coordinates_change_to_stamps_and_back_without_embedding_again(tmp_path, embedded):
    write_slide(slide := tmp_path / "a.svs", mpp=0.25)
    options = QUICK | {"size": 32}
    path = embed(slide, tmp_path / "out", **options)[0].features
    features, pixels, _ = read(path)
    assert FeatureFiles([path]).coords(0)[1:3] == (64, "px")
    bounds = np.array(FeatureFiles([path]).coords(0).bounds)

    embed(slide, tmp_path / "out", coords="um", **options)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["feats"], features)
        np.testing.assert_allclose(file["coords"], pixels * 0.25)
        assert (file.attrs["tile_size_um"], file.attrs["tile_size_px"]) == (16, 32)
    assert FeatureFiles([path]).coords(0)[1:] == (16, "um", tuple(bounds * 0.25))

    embed(slide, tmp_path / "out", **options)
    np.testing.assert_array_equal(read(path)[1], pixels)
    assert len(embedded) == 1


def test_clam_gets_bare_tensors_that_follow_the_features(slides, tmp_path):
    for seed in (0, 9):
        write_slide(slides / "a.svs", section(seed=seed))
        (result,) = embed(slides / "a.svs", tmp_path / "out", pt_files=True, **QUICK)
        tensor = torch.load(tmp_path / "out/pt_files/a.pt", weights_only=True)
        np.testing.assert_array_equal(tensor, read(result.features)[0])


@pytest.mark.parametrize(
    ("encoder", "width", "name"),
    [
        ("prov-gigapath", 1536, "gigapath"),
        ("virchow", 2560, "virchow-full"),
        ("timm:hf-hub:MahmoodLab/UNI2-h", 1536, "uni2"),
    ],
)
def test_files_name_their_encoder_as_stamp_does(encoder, width, name, tmp_path):
    header = Header("a", "", encoder, "", np.zeros((1, 2)), "um", 224, 224, 0.5, None, ())
    write_features(tmp_path / "a.h5", header, [np.ones((1, width))])
    assert read(tmp_path / "a.h5")[2]["extractor"] == name
    assert same_encoder(name, encoder)


def test_coordinates_count_from_the_slides_corner_beside_its_bounds(slides, tmp_path, monkeypatch):
    opened = PatchStore.__init__

    def with_bounds(store, path):
        opened(store, path)
        store.bounds = store.bounds._replace(x=64, y=32)

    monkeypatch.setattr(PatchStore, "__init__", with_bounds)
    coords = FeatureFiles([embed(slides / "a.svs", tmp_path / "out", **QUICK)[0].features]).coords(0)
    assert (set(map(tuple, coords.xy.tolist())), coords.bounds[:2]) == (SECTION_CELLS, (64, 32))


@pytest.mark.parametrize("damage", ["deleted", "cut", "value", "swapped", "new slide"])
def test_only_what_is_damaged_or_changed_is_made_again(damage, slides, tmp_path, embedded):
    first, second = (result.features for result in embed(slides, tmp_path / "out", **QUICK))
    before = read(first)[0]
    if damage == "deleted":
        first.unlink()
    elif damage == "value":
        with h5py.File(first, "r+") as file:
            file["features"][3, 3] += 1
    elif damage == "new slide":
        write_slide(slides / "a.svs", section(seed=9))
    else:
        first.write_bytes(first.read_bytes()[:-100] if damage == "cut" else second.read_bytes())
    assert [result.status for result in embed(slides, tmp_path / "out", **QUICK)] == ["ok", "ok"]
    assert len(embedded) == 3
    assert np.array_equal(read(first)[0], before) == (damage != "new slide")
    assert len(list(tmp_path.glob("out/history/*/a.h5"))) == (damage not in ("deleted", "new slide"))


def test_a_large_slide_is_embedded_again_once_its_resolution_is_corrected(
    slides, tmp_path, embedded, monkeypatch
):
    sample_every_slide(monkeypatch)
    restate(slides / "a.svs", b"MPP = 0.5", b"MPP = .25")
    assert read(embed(slides, tmp_path / "out", **QUICK)[0].features)[2]["patch_size_level0"] == 128
    restate(slides / "a.svs", b"MPP = .25", b"MPP = 0.5")
    for _ in range(2):
        assert read(embed(slides, tmp_path / "out", **QUICK)[0].features)[2]["patch_size_level0"] == 64
    assert len(embedded) == 3


def test_files_of_one_network_with_other_weights_are_another_encoders(slides, tmp_path):
    torch.save(ThreeLayerCNN().build(64).state_dict(), tmp_path / "tuned.pt")
    options = {"one": {}, "same": {}, "tuned": {"weights": tmp_path / "tuned.pt"}}
    one, same, tuned = (
        embed(slides / "a.svs", tmp_path / name, **QUICK | each)[0].features for name, each in options.items()
    )
    assert same_encoder(encoder_of([one, same]), "cnn3")
    with pytest.raises(InputError, match="different encoders"):
        encoder_of([one, tuned])


def test_a_slide_that_was_deleted_after_embedding_stays_in_the_manifest(slides, tmp_path):
    table = pd.DataFrame({"path": [str(slides / "a.svs"), str(slides / "b.svs")]})
    embed(table[:1], tmp_path / "out", **QUICK)
    (slides / "a.svs").unlink()
    assert "gone" in embed(table, tmp_path / "out", **QUICK)[0].warnings[-1]
    assert list(pd.read_csv(tmp_path / "out/manifest.csv")["path"]) == ["a.h5", "b.h5"]


def test_features_beside_their_slides_resume(slides, embedded):
    assert embed(slides, slides, **QUICK)[0].features == embed(slides, slides, **QUICK)[0].features
    assert len(embedded) == 2


def test_it_goes_on_past_bad_slides(cli, slides, tmp_path):
    (slides / "0.svs").write_text("not a slide")
    write_slide(slides / "1.svs", glass(512, 512))
    done = cli("embed", slides, "--out", tmp_path / "out", "--clinical", "patients.csv", *FLAGS)
    assert done.returncode == 0
    assert "clinical has no effect" in done.stdout
    assert "2 ok, 1 empty, 1 failed" in done.stdout
    assert list(pd.read_csv(tmp_path / "out/slides.csv")["status"]) == ["failed", "empty", "ok", "ok"]
    assert list(pd.read_csv(tmp_path / "out/manifest.csv")["path"]) == ["a.h5", "b.h5"]
    assert cli("embed", slides, "--out", tmp_path / "out", "--strict", *FLAGS).returncode == 2
    assert cli("embed", slides / "0.svs", "--out", tmp_path / "none", *FLAGS).returncode == 2


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "Cannot write .*out.*Make room"),
        (torch.OutOfMemoryError(), "ran out of memory.*--batch-size"),
    ],
)
def test_a_full_disk_or_gpu_stops_it_and_finished_slides_are_kept(
    error, message, slides, tmp_path, monkeypatch
):
    features = PatchEncoder.features

    def fail_the_second(*given):
        yield from features(*given)
        if (tmp_path / "out/a.h5").exists():
            raise error

    monkeypatch.setattr(PatchEncoder, "features", fail_the_second)
    with pytest.raises(InputError, match=message):
        embed(slides, tmp_path / "out", **QUICK)
    kept = {path.name for path in (tmp_path / "out").iterdir() if not path.name.startswith(".dgpath")}
    assert kept == {"a.h5", "embed.json"}


def test_nothing_of_the_users_is_replaced(slides, tmp_path):
    (slides / "slides.csv").write_text("path\na.svs\n")
    with pytest.raises(InputError, match="would replace the input"):
        embed(slides / "slides.csv", slides, **QUICK)

    embed(slides, out := tmp_path / "out", **QUICK)
    with pytest.raises(InputError, match=r"mpp was 0\.5, and is now 1\.0"):
        embed(slides, out, mpp=1, **QUICK)
    assert json.loads((out / "embed.json").read_text())["settings"]["tile"]["mpp"] == 0.5
    with FileLock(out / ".dgpath-embed.lock"), pytest.raises(InputError, match="Another dgpath embed"):
        embed(slides, out, **QUICK)

    mine = {name: f"my own {name}" for name in ("manifest.csv", "slides.csv", "b.h5")}
    for name, text in mine.items():
        (out / name).write_text(text)
    embed(slides, out, **QUICK)
    assert {path.name: path.read_text() for path in out.glob("history/*/*")} == mine
    assert len(pd.read_csv(out / "manifest.csv")) == 2

    (out / "embed.json").unlink()
    with pytest.raises(InputError, match=r"holds features, and no embed\.json"):
        embed(slides, out, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coords": "mm"}, "--coords"),
        ({"batch_size": 0}, "--batch-size"),
        ({"mpp": 1, "level": 0}, "one of them"),
        ({"sise": 64}, "Did you mean 'size'"),
        ({"backbone": "virchov2"}, "Did you mean 'virchow2'"),
        ({"backbone": "uni", "input_size": 100}, "only 224 px"),
        ({"input_size": 8}, "at least 16 px"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_written(options, message, slides, tmp_path):
    with pytest.raises(InputError, match=message):
        embed(slides, tmp_path / "out", **QUICK | options)
    assert not (tmp_path / "out").exists()


def test_a_folder_resumes_after_the_backbone_has_gained_an_option(slides, tmp_path, embedded, monkeypatch):
    embed(slides / "a.svs", tmp_path / "out", **QUICK)
    monkeypatch.setattr(ThreeLayerCNN, "depth", option(3, "A later release's option"), raising=False)
    assert ThreeLayerCNN().options == {"depth": 3}
    assert embed(slides / "a.svs", tmp_path / "out", **QUICK)[0].status == "ok"
    assert len(embedded) == 1
    with pytest.raises(InputError, match="depth was None, and is now 4"):
        embed(slides / "a.svs", tmp_path / "out", settings={"cnn3.depth": 4}, **QUICK)
