"""Compares the patch attack, the spatial attack and `certify` with ART's, on the same images.

python benchmarks/threats.py --model=model.keras --data=test.npz --train=train.npz --images=40
"""

import argparse
import time

import keras
import numpy as np
from art.attacks.evasion import AdversarialPatchTensorFlowV2, SpatialTransformation
from art.estimators.certification.randomized_smoothing import TensorFlowV2RandomizedSmoothing
from art.estimators.classification import TensorFlowV2Classifier

import tf_robust
from tf_robust import Patch, Spatial, evaluation
from tf_robust.network import OpenedModel


def timed(name, work):
    wall, cpu = time.perf_counter(), time.process_time()
    outcome = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"  {name:<10}{wall:7.1f} s {cpu:7.1f} CPU s   {outcome}", flush=True)


def patch(model, art, test, train, share):
    images, labels = test.floats(), test.labels
    scale = Patch(share).side(test.image_shape) / test.image_shape[0]

    def ours():
        results = evaluation.evaluate(
            model, test, threats=Patch(share), suite="fast", training_images=train
        )
        (found,) = results.threats
        return f"{found.robust.sum()} survive, and {found.universal.withstood.sum()} the sticker"

    def theirs():
        # ART has no search for each image, so its one patch is fitted on the very test images.
        attack = AdversarialPatchTensorFlowV2(
            TensorFlowV2Classifier(**art),
            scale_min=0.8 * scale,
            scale_max=scale,
            learning_rate=5 / 255,
            targeted=False,
            verbose=False,
        )
        attack.generate(images, labels)
        tries = [attack.apply_patch(images, scale) for _ in range(100)]
        right = np.array([np.argmax(art["model"](x), 1) == labels for x in [images, *tries]])
        changed = (np.abs(tries[0] - images) > 1 / 255).any(3).mean()
        return (
            f"{right.all(0).sum()} survive 100 places, and {right[:2].all(0).sum()} one. "
            f"It changes {changed:.0%} of the pixels."
        )

    timed("ours", ours)
    timed("ART", theirs)


def spatial(model, art, test):
    def ours():
        results = evaluation.evaluate(model, test, threats=Spatial(30, 0.1), suite="fast")
        return f"{results.robust.sum()} survive"

    def theirs():
        # ART returns one pose for all images. It is credited with each image's worst instead.
        classifier, right = TensorFlowV2Classifier(**art), []
        predict = classifier.predict

        def recorded(images, batch_size):
            # It is also spared the batches of one image that it asks for.
            right.append((logits := predict(images)).argmax(1) == test.labels)
            return logits

        classifier.predict = recorded
        SpatialTransformation(classifier, 10, 5, 30, 31, verbose=False).generate(test.floats())
        return f"{np.all(right, 0).sum()} survive"

    timed("ours", ours)
    timed("ART", theirs)


def certify(model, art, test, sigma):
    radii = sigma * np.arange(1, 7) / 2

    def counts(radius):
        return f"certified at {radii.tolist()}: {(radius[:, None] >= radii).sum(0).tolist()}"

    def ours(attack):
        found = tf_robust.certify(model, test, sigma=sigma, attack=attack).certificate
        return f"{counts(found.radius)}, mean radius {found.radius.mean():.3f}"

    def theirs():
        smoothed = TensorFlowV2RandomizedSmoothing(**art, sample_size=100, scale=sigma, alpha=0.001)
        answers, radius = smoothed.certify(test.floats(), n=100_000, batch_size=500)
        radius = radius * (answers == test.labels)
        return f"{counts(radius)}, mean radius {radius.mean():.3f}"

    timed("ours", lambda: ours(attack=False))
    timed("+ attack", lambda: ours(attack=True))
    timed("ART", theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="From [0, 1] images to logits.")
    parser.add_argument("--data", required=True)
    parser.add_argument("--train", required=True, help="Images to fit the universal patch on.")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--certified", type=int, default=10, help="How many images to certify.")
    parser.add_argument("--patch", type=float, default=0.05)
    parser.add_argument("--sigma", type=float, default=0.25)
    parser.add_argument("--only", nargs="+", default=["patch", "spatial", "certify"])
    flags = parser.parse_args()

    network = keras.saving.load_model(flags.model)
    shape = network.input_shape[1:]
    test = tf_robust.load(flags.data, shape).for_testing().first(flags.images)
    model = OpenedModel.of(network, "0-1").settled(test)
    art = {
        "model": network,
        "nb_classes": network.output_shape[-1],
        "input_shape": shape,
        "clip_values": (0.0, 1.0),
    }
    right = np.argmax(art["model"](test.floats()), 1) == test.labels
    print(f"{right.sum()} of {len(test)} images are right without an attack.")
    for name in flags.only:
        print(name)
        if name == "patch":
            patch(model, art, test, tf_robust.load(flags.train, shape).train, flags.patch)
        elif name == "spatial":
            spatial(model, art, test)
        else:
            certify(model, art, test.head(flags.certified), flags.sigma)


if __name__ == "__main__":
    main()
