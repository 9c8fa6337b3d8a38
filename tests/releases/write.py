"""Writes the tiny run folders with which tests/test_releases.py checks that old ones still open.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/releases/write.py tests/releases/NAME.zip

Run it once for each release that changes what is stored, and never write an archive again.
"""

import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from PIL import Image

PLACEHOLDER = "{FOLDER}"
"""Stands in the archive for the folder that it was written in."""

_SMALL = "--gin_file=madry --epochs=2 --batch_size=16 --gin_param=PGD.steps=1 --suite=pgd"
_TINY = "--model=small_cnn --gin_param=small_cnn.filters=(2,) --gin_param=small_cnn.features=4"
COMMANDS = {
    "finished": f"train {_SMALL} --model=mine.keras --data=photos --epsilon=0.1",
    "interrupted": f"train {_SMALL} {_TINY} --data=sorted.npz --gin_param=Experiment.examples=75"
    " --gin_param=Stage.checkpoint_minutes=0 --gin_param=Stage.precision=float32",
    "generated": "generate --data=sorted.npz --epochs=1 --batch_size=8 --count=12"
    " --gin_param=Stage.steps_per_epoch=2 --gin_param=unet.widths=(2,)",
    "swept": f"sweep {_SMALL} {_TINY} --data=sorted.npz --vary=PGD.relative_step=0.5",
}


def write_inputs():
    """Images in class order, some of them twice, which later releases would split otherwise."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(3), 30)
    patterns = rng.integers(40, 216, (3, 8, 8, 3))
    images = np.uint8(patterns[labels] + rng.integers(-40, 40, (90, 8, 8, 3)))
    images[1::5] = images[::5]
    np.savez("sorted.npz", image=images, label=labels)
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := Path("photos", "abc"[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row}.png", compress_level=row % 2)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(3)]
    )
    model.set_weights([(patterns - patterns.mean(0)).reshape(3, -1).T / 2550, np.zeros(3)])
    model.save("mine.keras")


def write_runs():
    from tf_robust.cli.main import run

    for name, line in COMMANDS.items():
        assert run([*line.split(), f"--workdir={name}"]) == 0
    # What a kill before the last checkpoint would have left, and how the run really ended.
    shutil.move("interrupted/model.keras", "unbroken.keras")
    max(Path("interrupted/checkpoints/train").iterdir()).unlink()
    for path in Path("interrupted").iterdir():
        if path.name not in ("checkpoints", "config.gin", "run.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_LZMA) as archive:
        os.chdir(folder := tempfile.mkdtemp())
        os.environ["TF_ROBUST_CACHE"] = tempfile.mkdtemp()
        write_inputs()
        write_runs()
        for path in sorted(Path().rglob("*")):
            if path.is_file() and "tensorboard" not in path.parts and path.name != "log.txt":
                content = path.read_bytes()
                if path.suffix in (".json", ".gin", ".html"):
                    content = content.replace(folder.encode(), PLACEHOLDER.encode())
                if path.name != "examples.npz":  # It names files, and nothing reads it.
                    archive.writestr(str(path), content)
