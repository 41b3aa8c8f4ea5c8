import pytest

from dgpath import InputError, load_cohort
from dgpath.plugin.settings import Settings

METADATA = [
    ",patient,node,x_coord,y_coord,tumor,slide,center,split",
    "0,004,4,3328,21792,1,0,0,0",
    "1,004,4,96,0,0,0,0,1",
    "2,020,2,96,32,0,10,1,0",
    "3,42,3,0,64,1,23,2,0",
]
IDS = [
    "patches/patient_004_node_4/patch_patient_004_node_4_x_3328_y_21792.png",
    "patches/patient_004_node_4/patch_patient_004_node_4_x_96_y_0.png",
    "patches/patient_020_node_2/patch_patient_020_node_2_x_96_y_32.png",
    "patches/patient_042_node_3/patch_patient_042_node_3_x_0_y_64.png",
]


@pytest.fixture
def folder(tmp_path, put, table):
    put(*(f"camelyon17_v1.0/{name}" for name in IDS))
    return table(*METADATA, name="camelyon17_v1.0/metadata.csv").parent


def test_the_folder_loads_as_it_comes(folder):
    for data in (folder, folder.parent, folder / "metadata.csv"):
        cohort = load_cohort(data)
        assert (cohort.name, cohort.kind, cohort.label_level) == ("camelyon17", "patches", "patch")
        assert cohort.items["path"].tolist() == [f"{folder}/{name}" for name in IDS]
        assert cohort.items[["site", "label", "patient"]].to_numpy().tolist() == [
            ["0", "tumor", "004"],
            ["0", "normal", "004"],
            ["1", "normal", "020"],
            ["2", "tumor", "042"],
        ]
        assert "split" not in cohort.items


def test_the_official_split(folder):
    cohort = load_cohort(folder, settings=Settings({"camelyon17.split": "official"}))
    assert cohort.items["split"].tolist() == ["train", "test", "validation", "test"]
    assert cohort.settings == {"holdout": ["2"]}


def test_an_absent_or_damaged_download(folder, table):
    with pytest.raises(InputError, match="does not download"):
        load_cohort("camelyon17")
    (folder / IDS[1]).unlink()
    with pytest.raises(InputError, match="Cannot find 1 of 4 files"):
        load_cohort(folder)
    table(*METADATA, "4,004,4,0,0,yes,0,0,0", name="camelyon17_v1.0/metadata.csv")
    with pytest.raises(InputError, match=r"Row 6 .* has tumor 'yes'"):
        load_cohort(folder)
