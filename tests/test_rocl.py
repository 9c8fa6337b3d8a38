import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import PGD, InputError, LinearProbe, Linf, RoCL, Standard, augment, export, models
from tf_robust.attacks.instance import instance_loss
from tf_robust.ground.rng import Rng
from tf_robust.losses.contrastive import Contrastive, Embedded, unit
from tf_robust.network import stored

from . import helpers

VIEWS = np.random.default_rng(0).normal(size=(3, 4, 5))
VIEWS /= np.linalg.norm(VIEWS, axis=-1, keepdims=True)
IMAGES, LABELS = helpers.blobs(24)


def embedded(views):
    return [Embedded(view, view) for view in tf.unstack(views)]


def by_the_code(anchors, others, labels=range(4)):
    """The mean over anchors of the mean ℓ over their positives. `others` are the second vectors."""
    cells = [(view, image) for view in range(len(anchors)) for image in range(4)]
    terms = []
    for anchor in cells:
        weights = {
            cell: np.exp(anchors[anchor] @ others[cell] / 0.5) for cell in cells if cell != anchor
        }
        positives = [w for cell, w in weights.items() if labels[cell[1]] == labels[anchor[1]]]
        terms.append(np.mean(-np.log(np.array(positives) / sum(weights.values()))))
    return np.mean(terms)


def by_the_paper(views, anchor, positives):
    terms = []
    for image in range(4):
        weights = np.exp(views @ views[anchor, image] / 0.5)
        close, far = weights[positives, image].sum(), np.delete(weights[:2], image, 1).sum()
        terms.append(-np.log(close / (close + far)))
    return np.mean(terms)


REFERENCES = {
    # Stopping the gradient means that the second vectors stay at VIEWS while the first move.
    "code": lambda v: 2 * by_the_code(v, VIEWS) + 0.3 * by_the_code(v[[2, 1]], VIEWS[[2, 1]]),
    "paper": lambda v: by_the_paper(v, 0, [1, 2]) + 0.3 * by_the_paper(v, 2, [1]),
}


@pytest.mark.parametrize("formula", REFERENCES)
def test_both_losses_and_their_gradients_match_float64(formula):
    views = tf.constant(VIEWS, tf.float32)
    contrastive = Contrastive(0.5, formula)
    reference = REFERENCES[formula]
    with tf.GradientTape() as tape:
        tape.watch(views)
        parts = embedded(views)
        loss = tf.reduce_mean(contrastive.main(*parts) + 0.3 * contrastive.regulariser(*parts))
    assert float(loss) == pytest.approx(reference(VIEWS), rel=1e-5)
    steps = 1e-6 * np.eye(VIEWS.size).reshape(-1, *VIEWS.shape)
    slopes = [(reference(VIEWS + step) - reference(VIEWS - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(np.ravel(tape.gradient(loss, views)), slopes, atol=1e-5)


def test_the_supervised_loss_matches_float64():
    labels = tf.constant([0, 1, 0, 2])
    loss = Contrastive().symmetric(
        embedded(tf.constant(VIEWS[:2], tf.float32)), Embedded(labels, labels)
    )
    assert np.mean(loss) == pytest.approx(by_the_code(VIEWS[:2], VIEWS[:2], [0, 1, 0, 2]), rel=1e-5)


def test_the_instance_wise_attack_raises_every_images_loss():
    encoder, images = helpers.linear(6, helpers.SHAPE), tf.constant(IMAGES / 255, tf.float32)
    (clean,) = embedded(unit(encoder(images))[None])
    loss_fn = instance_loss(encoder, Contrastive(), clean, clean)
    assert (
        (loss_fn(PGD(Linf(0.1), 7)(loss_fn, images, Rng(0)).images) > loss_fn(images)).numpy().all()
    )


def test_pretraining_without_labels_then_a_head_from_few():
    model = helpers.convnet()
    trainer = RoCL(models.encoder_of(model), PGD(Linf(0.02), 2), projector_sizes=(16, 8))
    trainer.compile(keras.optimizers.Adam(0.01))
    losses = trainer.fit(IMAGES, batch_size=12, epochs=20, verbose=0).history["loss"]
    assert np.mean(losses[-4:]) < np.mean(losses[:4])
    probe = LinearProbe(model)
    probe.compile(keras.optimizers.Adam(0.1))
    probe.fit(IMAGES[:6], LABELS[:6], epochs=30, verbose=0)
    assert np.mean(np.argmax(model(IMAGES / 255), 1) == LABELS) > 0.9


def test_cached_features_train_the_head_as_a_frozen_encoder_does():
    cached, frozen = helpers.convnet(), helpers.convnet()
    frozen.set_weights(cached.get_weights())
    for layer in frozen.layers[:-1]:
        layer.trainable = False
    histories = []
    for trainer in (LinearProbe(cached), Standard(frozen, precision="float32")):
        trainer.compile("sgd")
        histories.append(
            trainer.fit(IMAGES, LABELS, 8, 2, 0, validation_data=(IMAGES, LABELS)).history
        )
    helpers.assert_same_weights(cached, frozen, atol=1e-5)
    assert histories[0]["val_loss"] == pytest.approx(histories[1]["val_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "batch_size", "message"),
    [({}, 1, "negatives"), ({"supervised": True}, 8, "needs labels")],
)
def test_what_cannot_work_is_refused(options, batch_size, message):
    trainer = RoCL(models.encoder_of(helpers.convnet()), **options)
    trainer.compile()
    with pytest.raises(InputError, match=message):
        trainer.fit(IMAGES, batch_size=batch_size)


def test_a_smoothed_model_averages_its_views_and_is_stored_and_served(tmp_path):
    model, images = helpers.linear(3, helpers.SHAPE, 0.2, "softmax"), np.float32(IMAGES[:2] / 255)
    expected = (model(images) + model(images[:, :, ::-1])) / 2
    stored.save(
        stored.Stored(augment.smoothed(model, [augment.Flip()], 2000), helpers.SHAPE),
        tmp_path / "m.keras",
    )
    served = tf.saved_model.load(export(tmp_path / "m.keras", tmp_path / "serving"))
    first, second = (
        served.signatures["serve_float"](images=tf.constant(images))["probabilities"]
        for _ in range(2)
    )
    np.testing.assert_allclose(first, expected, atol=0.03)
    assert not np.array_equal(first, second)
