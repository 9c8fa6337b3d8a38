"""Run folders that earlier releases wrote still open, evaluate, export and resume."""

import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_robust
from tf_robust.data.opening import DataSettings, open_splits
from tf_robust.recipes import jobs
from tf_robust.recipes.recipe import Recipe

from . import helpers
from .helpers import results
from .releases.write import COMMANDS, PLACEHOLDER


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("releases/*.zip")))
def _unpacked(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall()
    for path in [*Path().rglob("*.json"), *Path().rglob("*.gin")]:
        path.write_text(path.read_text().replace(PLACEHOLDER, str(tmp_path)))


def repeat(name):
    return [*COMMANDS[name].split(), f"--workdir={name}"]


def test_a_finished_run_evaluates_on_its_own_test_images_and_exports(command):
    stored, trained_on = results("finished"), np.load("finished/seen.npy")
    held_out = open_splits(DataSettings(str(Path("photos").resolve())), version=1).test
    fair = ~np.isin(held_out.fingerprints(), trained_on)
    answers = keras.saving.load_model("finished/model.keras")(held_out.floats())
    correct = np.argmax(answers, 1) == held_out.labels
    assert (len(correct), correct.mean()) == (stored["examples"], stored["clean_accuracy"])
    assert 0 < fair.sum() < len(fair)
    for model in ("finished", "finished/saved_model"):
        found = tf_robust.evaluate(model, "photos", suite="pgd")
        np.testing.assert_equal(found.paths, held_out.paths[fair])
        assert (found.left_out, found.classes) == ((~fair).sum(), stored["classes"])
        assert found.threats[0].threat == tf_robust.Linf(0.1)
    command("export", "--model=finished", "--output=serving")
    old, new = (list(tf_robust.predict(m, "photos/b")) for m in ("finished/saved_model", "serving"))
    assert [answer[:2] for answer in new] == [answer[:2] for answer in old]
    assert "Resuming 'train' from step 8" in command(*repeat("finished"))
    assert results("finished")["clean_accuracy"] == correct[fair].mean()


def test_an_interrupted_run_ends_as_it_would_have(command):
    assert "Resuming 'train' from step 7" in command(*repeat("interrupted"))
    ours, theirs = map(keras.saving.load_model, ("interrupted/model.keras", "unbroken.keras"))
    helpers.assert_same_weights(ours, theirs, atol=1e-5)


def test_generated_images_open_and_grow(command):
    before = tf_robust.load("generated").train.pixels()
    assert "after 1 of 1 shards" in command(*repeat("generated"))
    np.testing.assert_equal(tf_robust.load("generated").train.pixels(), before)
    assert before.shape == (12, 8, 8, 3)


def test_a_trial_of_a_sweep_is_tabulated_without_training_again(command):
    stored = results("swept")["trials"]
    # The sweep's own record has digests of absolute paths, which unpacking has changed.
    for name in ("run.json", "results.json", "results.csv", "report.html"):
        Path("swept", name).unlink()
    assert "1 of 1 trials are finished already" in command(*repeat("swept"))
    assert results("swept")["trials"] == stored


def test_a_bundled_recipe_keeps_the_digest_by_which_an_earlier_sweep_knows_it():
    Recipe({"gin_file": ["madry"], "data": ["demo"], "seed": 0, "gin_param": ["PGD.steps=1"]})
    assert jobs._config_digests("a") == {"config of a": "a7b63964b883d2c6"}
