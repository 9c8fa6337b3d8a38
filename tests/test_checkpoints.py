import os
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import MEADA, PGD, TRADES, Linf, RoCL, Standard, augment, models
from tf_robust.trainers import Checkpoints, KeepBest
from tf_robust.trainers.feed import Feed

from . import helpers

IMAGES, LABELS = helpers.blobs(24)
OPTIONS = {"augment": augment.Shift(1), "average_decay": 0.8}
MAKERS = {
    "trades": lambda model: TRADES(model, PGD(Linf(0.03), 2), **OPTIONS),
    "me_ada": lambda model: MEADA(model, rounds_after=[1], steps=2, **OPTIONS),
    "rocl": lambda model: RoCL(
        models.encoder_of(model), PGD(Linf(0.03), 2), projector_sizes=(8, 4), **OPTIONS
    ),
}


def run(folder, make=MAKERS["trades"], stop_at=None, callbacks=(), best=None):
    keras.utils.set_random_seed(0)
    model = helpers.convnet(dropout=0.3)
    trainer = make(model)
    trainer.compile("adam")

    def interrupt(batch, logs):
        if trainer.step == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    callbacks = [
        *callbacks,
        *filter(None, [best]),
        keras.callbacks.LambdaCallback(on_train_batch_end=interrupt),
        Checkpoints(folder),
    ]
    trainer.fit(IMAGES, LABELS, 8, 3, 0, callbacks)
    return model


@pytest.mark.parametrize("name", MAKERS)
def test_a_run_stopped_inside_and_between_epochs_ends_the_same(name, tmp_path):
    for step in (3, 5):
        with pytest.raises(SystemExit):
            run(tmp_path / "stopped", MAKERS[name], stop_at=step)
    helpers.assert_same_weights(
        run(tmp_path / "stopped", MAKERS[name]), run(tmp_path / "whole", MAKERS[name])
    )


def test_the_clock_waits_for_the_batch_when_both_share_a_graph_as_in_keras_3_15():
    trainer, feed, read = Standard(helpers.convnet()), Feed.of(IMAGES, LABELS, 8), []
    trainer.compile("sgd")
    trainer.prepare(feed, 1)

    def first_step():
        time.sleep(0.2)
        read.append(trainer.step)
        return read[-1]

    batches = iter(feed.for_training(first_step, 3, 3, seed=0, replicas=1))
    step = tf.function(trainer.train_step)
    tf.function(lambda: step(batches.get_next()))()
    assert (read, trainer.step) == ([0], 1)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog):
    whole = run(tmp_path)
    newest = max(tmp_path.glob("step_*.npz"))
    newest.write_bytes(newest.read_bytes()[:-2000])
    helpers.assert_same_weights(run(tmp_path), whole)
    assert "is damaged" in caplog.text


def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        run(tmp_path, stop_at=2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_up(path, **_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(OSError, match="No space"):
        run(tmp_path, stop_at=3)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_best_model_survives_a_restart(tmp_path):
    ends = []

    class Score(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["score"] = 0.4 if epoch else 0.6
            ends.append(self.model.get_weights())

    with pytest.raises(SystemExit):
        run(tmp_path, stop_at=4, callbacks=[Score()], best=KeepBest("score"))
    np.testing.assert_equal(
        run(tmp_path, callbacks=[Score()], best=KeepBest("score")).get_weights(), ends[0]
    )


def test_a_second_fit_resumes_from_its_own_start(tmp_path):
    def second_fit(*callbacks):
        keras.utils.set_random_seed(0)
        trainer = Standard(helpers.convnet())
        trainer.compile("sgd")
        trainer.fit(IMAGES, LABELS, 8, 1, 0)
        trainer.fit(IMAGES, LABELS, 8, 2, 0, [*callbacks, Checkpoints(tmp_path, minutes=0)])
        return trainer

    def crash(batch, logs):
        if batch == 1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        second_fit(keras.callbacks.LambdaCallback(on_train_batch_end=crash))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert second_fit().step == 9
