"""Keras's own callbacks, on a trainer."""

import keras
import numpy as np
import pytest

from tf_robust import PGD, Linf, Madry, Ramp, Standard

from . import helpers

DATA = helpers.blobs(16)


def fit(*callbacks, epochs=4):
    keras.utils.set_random_seed(0)
    model = helpers.linear(3, helpers.SHAPE, scale=0.01)
    trainer = Madry(model, PGD(Linf(0.1), 1), ramp=Ramp(1), average_decay=0.5, recover=False)
    trainer.compile("adam")
    history = trainer.fit(*DATA, 8, epochs, 0, callbacks, validation_data=DATA).history
    return trainer, history


def test_callbacks_that_monitor_an_accuracy_take_higher_for_better(tmp_path):
    scores, ends = iter([0.2, 0.6, 0.4, 0.9]), []

    class Score(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_robust_accuracy"] = next(scores)
            ends.append(self.model.get_weights())

    path = tmp_path / "best.weights.h5"
    fit(
        Score(),
        keras.callbacks.EarlyStopping("val_robust_accuracy"),
        keras.callbacks.ReduceLROnPlateau("val_accuracy"),
        keras.callbacks.ModelCheckpoint(path, "val_robust_accuracy", 0, True, True),
    )
    assert len(ends) == 3
    (fresh := helpers.linear(3, helpers.SHAPE)).load_weights(path)
    np.testing.assert_equal(fresh.get_weights(), ends[1])


def test_backup_and_restore_ends_as_an_unbroken_run_does(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(
            keras.callbacks.BackupAndRestore(tmp_path / "backup"),
            keras.callbacks.LambdaCallback(on_epoch_begin=crash),
        )
    resumed, history = fit(keras.callbacks.BackupAndRestore(tmp_path / "backup"))
    assert len(history["loss"]) == 2
    helpers.assert_same_weights(resumed, fit()[0])


def test_weights_that_were_saved_with_their_trainer_around_them_load(tmp_path):
    old, new = (Standard(helpers.convnet()) for _ in range(2))
    for trainer in (old, new):
        trainer.build((None, *helpers.SHAPE))
    keras.Model.save_weights(old, tmp_path / "old.weights.h5")
    new.load_weights(tmp_path / "old.weights.h5")
    helpers.assert_same_weights(new, old)
