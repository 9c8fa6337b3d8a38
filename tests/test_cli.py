import csv
import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest

from tf_robust.runs.folder import RunFolder

from . import helpers
from .helpers import SMALL, results

IMAGES, LABELS = helpers.blobs(90)
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def test_a_run_its_repeat_and_what_may_not_overwrite_it(command, tmp_path):
    train = ["train", *SMALL, "--data=data.npz", "--epsilon=4/255"]
    command(*train, "--workdir=a")
    for name in (
        "config.gin",
        "model.keras",
        "saved_model/1/saved_model.pb",
        "report.html",
        "checkpoints",
        "tensorboard",
    ):
        assert (tmp_path / "a" / name).exists()
    assert "threat.epsilon = '4/255'" in (tmp_path / "a/config.gin").read_text()
    first = keras.saving.load_model("a/model.keras")

    assert "Resuming 'train' from step 8" in command(*train, "--workdir=a")
    command("train", "--gin_file=a/config.gin", "--workdir=b")
    for folder in "ab":
        helpers.assert_same_weights(keras.saving.load_model(f"{folder}/model.keras"), first)

    before = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}
    assert "Stage.epochs was 2, and is now 3" in command(
        *train, "--epochs=3", "--workdir=a", status=2
    )
    assert "holds a run of `train`" in command("evaluate", "--model=a", "--workdir=a", status=2)
    with RunFolder("c").claim("train", {}):
        assert "Another process" in command(*train, "--workdir=c", status=2)

    # Naming the training data again must not put training images into the test.
    output = command(
        "evaluate", "--model=a/saved_model/1", "--data=data.npz", "--suite=pgd", "--workdir=e"
    )
    assert "ℓ∞ 4/255, the run's threat" in output
    assert results(tmp_path / "e")["examples"] == results(tmp_path / "a")["examples"] == 18
    shutil.copy("data.npz", "copy.npz")
    output = command("evaluate", "--model=a", "--data=copy.npz", "--suite=pgd", "--workdir=f")
    assert "Using the test images that the run held out" in output
    assert results("f")["examples"] == 18
    assert command("export", "--model=a", "--output=serving", messages=False) == "serving/1\n"

    np.savez("data.npz", image=255 - IMAGES, label=LABELS)
    assert "training data changed" in command(*train, "--workdir=a", status=2)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_run_that_diverged_at_once_can_be_corrected_in_its_folder(command):
    train = ["train", *SMALL, "--data=data.npz", "--workdir=a"]
    assert "NaN or infinite" in command(*train, "--gin_param=Stage.learning_rate=1e30", status=2)
    assert "SavedModel" in command(*train)


def test_test_labels_do_not_choose_the_checkpoint(command):
    for shift in (0, 1):
        np.savez(
            f"test{shift}.npz", image=helpers.blobs(9, seed=1)[0], label=(LABELS[:9] + shift) % 3
        )
        command(
            "train", *SMALL, "--data=data.npz", f"--test_data=test{shift}.npz", f"--workdir={shift}"
        )
    helpers.assert_same_weights(*(keras.saving.load_model(f"{n}/model.keras") for n in (0, 1)))


def test_from_an_own_model_and_domains_of_photos_to_predictions(command, tmp_path):
    names = ["=cat", "dog", "émeu"]
    for index, domain in enumerate(("art", "photo", "sketch")):
        helpers.write_folders(
            tmp_path / "pacs" / domain, IMAGES[index * 30 :][:30], LABELS[:30], names
        )
    shutil.rmtree(tmp_path / "pacs/sketch/dog")
    body = [
        keras.layers.RandomContrast(0.1),
        keras.layers.Rescaling(1 / 255),
        helpers.convnet(head="softmax", dropout=0.1),
    ]
    keras.Sequential([keras.Input(helpers.SHAPE), *body]).save("mine.keras")
    output = command(
        *(
            "train",
            *SMALL,
            "--model=mine.keras",
            "--epochs=25",
            "--balance_classes",
        ),
        *(
            "--gin_param=Stage.optimizer=@Adam",
            "--gin_param=Stage.augment=[]",
            "--data=pacs",
            "--test_data=pacs/sketch",
            "--shift=pacs/art",
            "--workdir=r",
        ),
    )
    found = results(tmp_path / "r")
    assert "takes pixels from 0 to 255" in output
    assert "on 54 images" in output
    assert "Experiment.pixels = '0-255'" in (tmp_path / "r/config.gin").read_text()
    assert "drawn from --data" not in output
    assert (found["classes"], found["examples"], found["clean_accuracy"], found["shifts"]) == (
        names,
        20,
        1,
        {"art": 1},
    )
    assert found["before"]["clean_accuracy"] < 1
    rows = list(
        csv.DictReader(
            command("predict", "--model=r/saved_model", "pacs/sketch", messages=False).splitlines()
        )
    )
    assert [row["class"] for row in rows] == ["'=cat"] * 10 + ["émeu"] * 10


def test_an_encoder_from_unlabelled_images_gets_a_head_later(command, tmp_path):
    np.savez("unlabelled.npz", image=IMAGES)
    short = ["--epochs=1", "--batch_size=16", "--gin_param=Stage.checkpoint_minutes=5"]
    command(
        "train",
        "--gin_file=rocl/pretrain",
        "--model=small_cnn",
        "--data=unlabelled.npz",
        *short,
        "--workdir=pre",
    )
    command(
        "train",
        "--gin_file=rocl/head",
        "--model=pre",
        "--data=data.npz",
        *short,
        "--suite=pgd",
        "--workdir=head",
    )
    encoder, whole = (
        keras.saving.load_model(path).get_weights()
        for path in ("pre/encoder.keras", "head/model.keras")
    )
    np.testing.assert_equal(whole[:-2], encoder)
    command("evaluate", "--model=head", "--instance_source=pre", "--suite=pgd", "--workdir=e")
    assert list(results(tmp_path / "e")["threats"][0]["transfers"]) == ["pre (instance-wise)"]
    assert "needs labels" in command(
        "train", *SMALL, "--data=unlabelled.npz", "--workdir=x", status=2
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--epsilon=8", "Did you mean 8/255?"),
        ("--norm=l2", "needs an --epsilon"),
        ("--epoch=3", "Did you mean --epochs?"),
        ("--gin_file=qiuckstart", "Did you mean quickstart?"),
        ("--gin_param=PGD.stpes=3", "Did you mean steps?"),
        ("--gin_param=PDG.steps=3", "PDG"),
        ("--gin_param=PGD.steps=[", "not valid gin"),
        ("--gin_param=Madry.smoothing=0.1", "smoothing"),
        ("--gin_param=TRADES.weight=1", "no effect on this run: TRADES.weight"),
        ("--gin_param=Madry.label_smoothing=0.1", "no effect"),
        ("--gin_param=pretrain/PGD.steps=3", "no effect"),
        ("--gin_param=EPOCHS=3", "no effect"),
        ("--gin_param=SGD.learning_rate=1", "learning_rate"),
        ("--gin_file=proxy_mix", "--proxy"),
        ("--model=resnet19", "not in the zoo"),
        ("--shift=missing.npz", "does not exist"),
        ("--test_data=data.npz", "are training images, or copies"),
        ("--suite=best", "standard, fast or pgd"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(command, tmp_path, extra, message):
    output = command("train", *SMALL, "--data=data.npz", extra, "--workdir=w", status=2)
    assert output.startswith("Error: ")
    assert message in output
    assert output.count("\n") == 1
    assert not (tmp_path / "w").exists()


def test_an_own_objective_is_found_beside_its_gin_file_kept_and_guarded(command, tmp_path):
    (tmp_path / "mine").mkdir()
    code = (
        "import gin, tf_robust\n"
        "@gin.register\n"
        "class Raised(tf_robust.Madry):\n"
        "    def objective(self, batch, rng):\n"
        "        outcome = super().objective(batch, rng)\n"
        "        return outcome._replace(losses=outcome.losses + 100)\n"
    )
    (module := tmp_path / "mine/my_objective.py").write_text(code)
    from_windows = "import my_objective\r\ninclude 'madry.gin'\r\nStage.trainer = @Raised\r\n"
    (tmp_path / "mine/mine.gin").write_bytes(from_windows.encode("utf-8-sig"))
    train = ["train", "--gin_file=mine/mine.gin", *SMALL[1:], "--data=data.npz", "--workdir=w"]
    assert "Did you mean recover?" in command(*train, "--gin_param=Raised.recovre=0", status=2)
    command(*train)
    assert json.loads((tmp_path / "w/history.json").read_text())["stages"]["train"][0]["loss"] > 100

    module.write_text(code.replace("100", "200"))
    assert "the code of my_objective changed" in command(*train, status=2)
    assert (tmp_path / "w/code/my_objective.py").read_text() == code
    module.write_text(f"# A comment changes nothing.\n{code}")
    assert "Resuming" in command(*train)


def test_check_finds_unreadable_files_and_duplicates_across_splits(command, tmp_path):
    helpers.write_folders(tmp_path / "d/train", IMAGES[:9], LABELS[:9], ["[red]a", "b", "c"])
    helpers.write_folders(tmp_path / "d/test", IMAGES[9:12], LABELS[:3], ["[red]a", "b", "c"])
    assert ["[red]a", "3", "1"] in [
        line.split() for line in command("check", "--data=d").splitlines()
    ]
    shutil.copy(tmp_path / "d/train/b/1.png", tmp_path / "d/test/b/twin.png")
    (tmp_path / "d/train/c/broken.jpg").write_text("not an image")
    output = command("check", "--data=d", status=2)
    assert "Unreadable files: 1\n  d/train/c/broken.jpg" in output
    assert "Duplicates across splits: 1\n  d/test/b/twin.png = d/train/b/1.png" in output


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["list"]])
def test_help_and_list_do_not_wait_for_tensorflow(arguments):
    process = subprocess.run(
        [
            sys.executable,
            "-X",
            "importtime",
            "-c",
            "from tf_robust.cli.main import main; main()",
            *arguments,
        ],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "train" in process.stdout
    assert "tensorflow" not in process.stderr
