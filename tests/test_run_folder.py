"""A run folder touches nothing but its own files, and keeps nothing stale."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_robust
from tf_robust import InputError
from tf_robust.ground import files
from tf_robust.runs.folder import RunFolder

from . import helpers
from .helpers import QUICK

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def write(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"mine": 1}')


def test_only_its_own_drafts_are_deleted():
    theirs = ["w/paper/.ch1.drafts/v1.tex", "w/.notes.draft.md", "w/.notes.12.draft.md"]
    theirs += ["w/paper/.results.12.draft.json", "w/checkpoints/.notes.draft"]
    ours = ["w/.results.12.draft.json", "w/checkpoints/train/.step_000000001.7.draft.npz"]
    write(*theirs[:-1])
    with RunFolder("w").claim("train", {}):
        write(*ours, theirs[-1])
    with RunFolder("w").claim("train", {}):
        assert [Path(path).exists() for path in theirs + ours] == [True] * 5 + [False] * 2


@pytest.mark.parametrize("name", ["run.json", "examples.npz", "adversarial_linf_0.1.npz"])
def test_a_file_of_someone_elses_is_never_overwritten(name):
    write(f"w/{name}")
    with pytest.raises(InputError, match=f"already holds {name}"):
        RunFolder("w").claim("evaluate", {}).__enter__()
    assert [(path.name, path.read_text()) for path in Path("w").iterdir()] == [
        (name, '{"mine": 1}')
    ]


@pytest.mark.parametrize("workdir", ["photos", "photos/runs/a", "link/a"])
def test_a_folder_in_the_data_is_refused(workdir, tmp_path):
    helpers.write_folders(tmp_path / "photos", *helpers.blobs(30), "abc")
    Path("link").symlink_to("photos")
    before = set(Path("photos").rglob("*"))
    with pytest.raises(InputError, match="inside its data"):
        tf_robust.train(**QUICK, data="photos", workdir=workdir)
    assert set(Path("photos").rglob("*")) == before


def test_a_retraining_leaves_no_stale_export():
    images = helpers.blobs(90)[0]
    tf_robust.train(**QUICK, data="data.npz", precision="float32", workdir="w")
    shutil.rmtree("w/checkpoints")
    write("w/notes.txt")
    run = tf_robust.train(**QUICK, data="data.npz", precision="bfloat16", workdir="w")
    served = tf.saved_model.load("w/saved_model/1").signatures["serving_default"]
    np.testing.assert_allclose(served(images=images)["logits"], run.model(images / 255), atol=1e-5)
    assert Path("w/notes.txt").exists()
    assert len(list(Path("w/tensorboard/train").iterdir())) == 1


@given(st.lists(st.lists(st.text('a,"\r\n='), min_size=2, max_size=3), max_size=3))
def test_any_text_stays_one_cell_of_a_csv_file(rows):
    found = list(csv.reader(io.StringIO(files.as_csv(rows), newline="")))
    assert [[cell.removeprefix("'") for cell in row] for row in found] == rows
    assert not any(cell.startswith("=") for row in found for cell in row)
