"""Labels kept in tables, as Kaggle, Roboflow, Hugging Face and spreadsheets write them."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tf_robust import InputError, load
from tf_robust.data.opening import DataSettings, open_splits

from . import helpers

IMAGES, LABELS = helpers.blobs(30)
LABELS = np.random.default_rng(0).permutation(LABELS)
CLASSES = ("ant", "bee", "émeu")
NAMES = np.array(CLASSES)[LABELS]
FILES = [f"{row}.png" for row in range(30)]
TABLE = pd.DataFrame({"file": FILES, "label": NAMES})


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    monkeypatch.chdir(tmp_path / "d")


def write_images(folder, rows=range(30), first=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for row in rows:
        Image.fromarray(IMAGES[row]).save(Path(folder, f"{row - first}.png"))


def assert_holds(pool, rows=slice(None), names=NAMES):
    np.testing.assert_equal(pool.pixels(), IMAGES[rows])
    assert [pool.classes[label] for label in pool.labels] == list(map(str, names[rows]))


CSV = TABLE.to_csv(index=False)
WRITTEN = {
    "plain.csv": CSV.encode(),
    "index.csv": TABLE.to_csv().encode(),
    "excel.csv": TABLE.to_csv(index=False, sep=";", lineterminator="\r\n").encode("cp1252"),
    "unicode.tsv": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "title.csv": f"Insects and birds\n\n{CSV}\n,\n".encode("utf-8-sig"),
    "headless.csv": TABLE.to_csv(index=False, header=False).encode(),
    "spaces.txt": TABLE.to_csv(index=False, header=False, sep=" ").encode(),
    "ids.csv": pd.DataFrame({"id": range(30), "breed": NAMES}).to_csv(index=False).encode(),
    "windows.csv": TABLE.assign(file="C:\\old\\images\\" + TABLE.file).to_csv().encode(),
    "extras.csv": TABLE.assign(id=range(29, -1, -1), width=8, code=LABELS).to_csv().encode(),
    "one_hot.csv": pd.get_dummies(TABLE, "", "", columns=["label"], dtype=float).to_csv().encode(),
    "by_file.csv": TABLE.set_index("file").rename_axis(None).to_csv().encode(),
    "remarks.csv": TABLE.assign(remark="two\nlines", width=8, height=8).to_csv().encode(),
    "metadata.jsonl": TABLE.to_json(orient="records", lines=True).encode(),
    "names.parquet": TABLE.to_parquet(),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_every_way_of_writing_a_table_gives_the_same_labels(name):
    write_images("images")
    Path(name).write_bytes(WRITTEN[name])
    assert_holds(load(name).train)
    if not name.endswith(".txt"):
        assert_holds(load(".").train)


def test_kaggle_with_numbers_for_files_and_labels_and_an_unlabelled_test_set():
    write_images("train_images", range(20))
    write_images("test_images", range(20, 30), first=20)
    pd.DataFrame({"id": range(20), "has_x": LABELS[:20]}).to_csv("train.csv", index=False)
    pd.DataFrame({"id": range(10)}).to_csv("test.csv", index=False)
    pd.DataFrame({"id": range(10), "has_x": 0}).to_csv("sample_submission.csv", index=False)
    splits = load(".")
    assert_holds(splits.train, slice(20), LABELS)
    assert splits.test is None
    assert splits.train.aligned(3, CLASSES).labels.tolist() == LABELS[:20].tolist()


def test_roboflow_keeps_the_order_of_its_columns():
    for split, rows in {"train": range(20), "valid": range(20, 25), "test": range(25, 30)}.items():
        write_images(split, rows)
        lines = [
            f"{FILES[row]}, 0, "
            + ", ".join("01"[int(NAMES[row] == name)] for name in CLASSES[::-1])
            for row in rows
        ]
        header = "filename, Unlabeled, émeu, bee, ant"
        Path(split, "_classes.csv").write_text("\n".join([header, *lines]), "utf-8")
    splits = load(".")
    assert splits.train.classes == CLASSES[::-1]
    assert_holds(splits.validation, slice(20, 25))
    assert_holds(splits.test, slice(25, 30))


def test_tiny_imagenet_is_tested_on_its_validation_images():
    helpers.write_folders(Path("train"), IMAGES[:20], LABELS[:20], [f"{c}/images" for c in CLASSES])
    write_images("val/images", range(20, 30))
    write_images("test/images", range(3))
    boxes = TABLE[20:].assign(a=0, b=range(10), c=63, d=7)
    boxes.to_csv("val/val_annotations.txt", sep="\t", header=False, index=False)
    assert_holds(load(".").test, slice(20, 30))
    assert_holds(load("val").train, slice(20, 30))


def test_hugging_face_parquet_with_the_images_inside(tmp_path):
    def encoded(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    features = {"img": {"_type": "Image"}, "label": {"names": CLASSES[::-1], "_type": "ClassLabel"}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    Path("data").mkdir()
    parts = {"train-0-of-2": slice(10), "train-1-of-2": slice(10, 20), "test-0": slice(20, 30)}
    for name, rows in parts.items():
        content = {"img": list(map(encoded, IMAGES[rows])), "label": 2 - LABELS[rows]}
        pq.write_table(pa.table(content, metadata=notes), f"data/{name}.parquet")
    assert_holds(load(".", for_testing=True).for_testing(), slice(20, 30))
    (unpacked,) = (tmp_path / "cache").glob("*/*/row 3")
    unpacked.unlink()
    splits = load(".")
    assert splits.train.classes == CLASSES[::-1]
    assert_holds(splits.train, slice(20))
    assert_holds(splits.test, slice(20, 30))


def test_split_and_group_columns():
    write_images(".")
    table = TABLE.assign(set=["Train"] * 24 + ["test"] * 6, ward=np.arange(30) // 5)
    table.to_csv("labels.csv", index=False)
    splits = open_splits(DataSettings("labels.csv", columns={"group": "ward"}))
    assert_holds(splits.test, slice(25, 30))
    assert splits.left_out == 1
    assert set(splits.train.groups).isdisjoint(splits.validation.groups)


def test_an_ambiguous_column_is_refused_until_it_is_named():
    write_images("images_part_1", range(15))
    write_images("images_part_2", range(15, 30))
    pd.DataFrame({"image": FILES, "sex": ["f", "m"] * 15, "dx": NAMES}).to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=r"unclear which column .* \['sex', 'dx'\].*columns"):
        load(".")
    assert_holds(load(".", columns={"label": "dx"}).train)
    with pytest.raises(InputError, match="no column 'DX'"):
        load(".", columns={"label": "DX"})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("3.png", "gone.png"), "1 of the 30 files .* 'gone.png'"),
        (pd.concat([TABLE, TABLE[:1].assign(label="wasp")]), "the labels .*'wasp'"),
        (TABLE.assign(label=["Ant", *NAMES[1:]]), "'Ant' and 'ant'"),
        (TABLE.assign(label=LABELS / 4), "not one class"),
        (TABLE.assign(split="fold 1"), "the split 'fold 1'"),
        (TABLE[["file"]].assign(a=1, b=LABELS % 2), "several of the classes"),
        (TABLE.assign(file="x" + TABLE.file), "No column"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(table, message):
    write_images("images")
    table.to_csv("labels.csv", index=False)
    with pytest.raises(InputError, match=message):
        load("labels.csv")


def test_a_number_is_the_same_however_it_is_written():
    write_images(".")
    written = [("{}", "{:.1f}", "{:.2E}")[row % 3].format(n) for row, n in enumerate(LABELS)]
    TABLE.assign(label=written, patient=written).to_csv("labels.csv", index=False)
    pool = load(".").train
    assert_holds(pool, names=LABELS)
    assert set(pool.groups) == {"0", "1", "2"}


def test_rows_without_a_label_are_left_out():
    write_images(".")
    TABLE.assign(label=["", "NA", *NAMES[2:]]).to_csv("labels.csv", index=False)
    assert_holds(load(".").train, slice(2, None))


def test_class_folders_keep_their_labels_beside_a_table_and_take_its_groups():
    helpers.write_folders(Path(), IMAGES, LABELS, CLASSES)
    digest = load(".").train.digest()
    TABLE.assign(label=NAMES[::-1], patient=np.arange(30) // 2).to_csv("a.csv", index=False)
    Path("classes.csv").write_text("ant\nbee\n")
    pool = load(".").train
    assert pool.digest() == digest
    assert pool.groups.tolist() == [str(int(Path(path).stem) // 2) for path in pool.paths]
    TABLE.assign(label=["left", "right"] * 15).to_csv("a.csv", index=False)
    with pytest.raises(InputError, match="give different classes"):
        load(".")
    assert load(".", columns={"label": ""}).train.digest() == digest
