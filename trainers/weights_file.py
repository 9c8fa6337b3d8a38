"""A trainer's `.weights.h5` file, which serves two of Keras's callbacks at once.

`ModelCheckpoint` wants a file that the user's model can load, and `BackupAndRestore` one from which
training goes on. So the file is the model's own, with one more group that Keras passes over.
"""

from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from tf_robust.trainers.fitting import Fitting

_GROUP = "tf_robust"


def save(trainer: Fitting, filepath: Any, overwrite: bool, **options: Any) -> None:
    declined = not overwrite and Path(filepath).exists()
    trainer.model.save_weights(filepath, overwrite, **options)
    if trainer.built and h5py.is_hdf5(filepath) and not declined:
        with h5py.File(filepath, "a") as file:
            group = file.create_group(_GROUP)
            group.attrs["end"] = trainer.clock.end.numpy()
            for name, value in trainer.get_state().items():
                group[name.replace("/", ":")] = value


def load(trainer: Fitting, filepath: Any, **options: Any) -> None:
    state, end, of_whole_trainer = {}, None, False
    if h5py.is_hdf5(filepath):
        with h5py.File(filepath) as file:
            # Release 0.2.0 saved the trainer itself, under a name such as "madry" or "madry_1".
            owner = file["vars"].attrs.get("name", "") if "vars" in file else ""
            of_whole_trainer = _GROUP not in file and _kind(owner) == _kind(trainer.name)
            if _GROUP in file and trainer.built:
                state = {name.replace(":", "/"): np.array(v) for name, v in file[_GROUP].items()}
                end = file[_GROUP].attrs["end"]
    keras.Model.load_weights(trainer if of_whole_trainer else trainer.model, filepath, **options)
    if state and trainer.can_take(state):
        trainer.set_state(state)
        trainer.clock.end.assign(end)


def _kind(name: str) -> str:
    return name.rstrip("_0123456789")
