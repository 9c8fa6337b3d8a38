"""`train`, `generate`, `sweep` and `evaluate` from Python."""

import html
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_robust
from tf_robust import InputError
from tf_robust.runs.weights import copy_of

from . import helpers
from .helpers import QUICK, SMALL, results

IMAGES, LABELS = helpers.blobs(90)
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def test_a_command_and_its_call_give_the_same_weights_and_figures(command):
    model = helpers.convnet(dropout=0.2)
    model.save("mine.keras")
    weights = model.get_weights()
    command("train", *SMALL, "--model=mine.keras", "--data=data.npz", "--workdir=command")
    run = tf_robust.train(**QUICK | {"model": model}, data=(IMAGES, LABELS), workdir="call")

    helpers.assert_same_weights(run.model, keras.saving.load_model("command/model.keras"))
    np.testing.assert_equal(model.get_weights(), weights)
    figures = results("command")
    for ours, theirs in ((run.results, figures), (run.before, figures["before"])):
        assert ours.clean_accuracy == theirs["clean_accuracy"]
        assert ours.robust_accuracy == theirs["threats"][0]["robust_accuracy"]
    assert html.escape(Path("call/report.html").read_text()) in run._repr_html_()
    assert "Give --test_data" in " ".join(figures["warnings"])
    assert "Give `test_data`" in str(run.results)

    # A run is scored on what it held out, however its data is named.
    for stored, images in (("command", "data.npz"), ("command", None), (run, (IMAGES, LABELS))):
        found = tf_robust.evaluate(stored, images, threats=[])
        np.testing.assert_equal(found.predictions, run.results.predictions)
    with pytest.raises(InputError, match="in memory, so this needs `images`"):
        tf_robust.evaluate(run)
    part = tf_robust.evaluate(run, IMAGES[:40], LABELS[:40], suite="pgd")
    assert part.threats[0].threat == run.results.threats[0].threat
    assert 20 < part.left_out == 40 - len(part.labels)

    shipped = tf_robust.export(run, "phone.onnx")
    found = tf_robust.evaluate(shipped, IMAGES, LABELS, [], sources=[run])
    np.testing.assert_equal(found.predictions, run.results.predictions)

    model.set_weights([weight + 0.01 for weight in weights])
    with pytest.raises(InputError, match="the model changed"):
        tf_robust.train(**QUICK | {"model": model}, data=(IMAGES, LABELS), workdir="call")


def test_fine_tuning_a_run_holds_out_no_image_that_the_run_trained_on():
    first = tf_robust.train(**QUICK, data=(IMAGES[:45], LABELS[:45]), workdir="first")
    second = tf_robust.train(**QUICK | {"model": first}, data="data.npz", workdir="second")
    trained_on = tf_robust.load((IMAGES[:45], LABELS[:45])).completed().train.fingerprints()
    test = tf_robust.load("data.npz").completed().test
    leaked = np.isin(test.fingerprints(), trained_on).sum()
    assert second.results.left_out == leaked > 0
    assert len(tf_robust.evaluate(second, threats=[]).labels) == len(test) - leaked
    assert "drawn from" not in str(second.results)


class Rebuildable(helpers.Subclassed):
    def get_config(self):
        return {}


@pytest.mark.parametrize(
    "make",
    [
        Rebuildable,
        lambda: keras.Sequential(
            [
                keras.Input(helpers.SHAPE),
                keras.layers.Lambda(lambda x: tf.abs(x)),
                helpers.convnet(),
            ]
        ),
    ],
)
def test_any_model_in_memory_is_copied_with_its_frozen_layers(make):
    model = make()
    expected = model(IMAGES / np.float32(255))
    model.layers[-1].trainable = False
    twin = copy_of(model, helpers.SHAPE)
    np.testing.assert_equal(twin(IMAGES / np.float32(255)).numpy(), expected.numpy())
    assert len(twin.trainable_weights) == len(model.trainable_weights)
    assert not set(map(id, twin.weights)) & set(map(id, model.weights))


def test_generate_and_sweep_take_arrays_and_runs(capsys):
    tiny = {"Stage.steps_per_epoch": 1, "unet.widths": (2,), "Sampler.steps": 1}
    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
    generated = tf_robust.generate(data=data, count=9, epochs=1, bindings=tiny, workdir="g")
    assert generated.results["examples"] == len(tf_robust.load(generated).train) == 9
    capsys.readouterr()
    vary = {"Stage.augment": [[], ["@Flip()"]], "epsilon": [0.1]}
    options = {"data": data, "proxy": generated, "vary": vary, "print_commands": True}
    tf_robust.sweep("madry", model=helpers.convnet(), workdir="s", **options)
    plain, flipped = capsys.readouterr().out.splitlines()
    assert "'--gin_param=Stage.augment=[]'" in plain
    assert "'--gin_param=Stage.augment=[@Flip()]'" in flipped
    (stored,) = Path("s/inputs").glob("*.npz")
    assert f"--data={stored.resolve()} " in plain
    np.testing.assert_equal(np.load(stored)["image"], IMAGES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "does not take `epoch`. Did you mean `epochs`?"),
        ({"model": helpers.Subclassed()}, "pass **kwargs on to Keras"),
        ({"epochs": 0}, "`epochs` must be a whole number from 1, not 0."),
        ({"norm": "l2"}, "norm='l2' needs an `epsilon`"),
        ({"new_head": True}, "new_head=True are for a model of your own"),
        ({"bindings": {"Stage.augment": [tf_robust.augment.Flip()]}}, "such as '@Flip()'"),
    ],
)
def test_a_mistake_in_python_is_named_by_its_keyword(options, message):
    with pytest.raises(InputError) as error:
        tf_robust.train(**QUICK | options, data="data.npz", workdir="w")
    assert message in str(error.value)
    assert not Path("w").exists()
