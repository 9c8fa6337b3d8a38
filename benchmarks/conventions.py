"""Whether settling finds a model's pixels, and what it costs beside a default evaluation.

    python benchmarks/conventions.py MODEL.keras TEST.npz EPSILON

The model takes [0, 1]. A 1×1 convolution in front of it undoes each scaling in turn, which gives
a model that is known to expect that scaling. Times are CPU seconds on 1,000 images. The cost of
settling leaves out the one trace of the model that an evaluation needs in any case.
"""

import sys
import time

import keras
import numpy as np

import tf_robust
from tf_robust.models.pixels import SCALINGS, scalings_for
from tf_robust.network import OpenedModel


def expecting(pixels: str, model: keras.Model) -> keras.Model:
    channels = model.input_shape[-1]
    corners = np.eye(channels + 1, channels, -1, np.float32)[:, None, None]
    scaled = np.asarray(SCALINGS[pixels](corners))[:, 0, 0]
    undo, layer = np.linalg.inv(scaled[1:] - scaled[0]), keras.layers.Conv2D(channels, 1)
    whole = keras.Sequential([keras.Input(model.input_shape[1:]), layer, model])
    layer.set_weights([undo[None, None], -scaled[0] @ undo])
    return whole


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def run(path: str, data: str, epsilon: str) -> None:
    model, pool = keras.saving.load_model(path), tf_robust.load(data).for_testing().first(1000)
    known = OpenedModel(model, "known", pool.image_shape, None)
    _, whole = timed(
        tf_robust.evaluate, known, pool, threats=tf_robust.threats.parse("linf", epsilon)
    )
    print(f"A default evaluation takes {whole:.1f} s.")
    for pixels in scalings_for(pool.image_shape[-1]):
        variant = expecting(pixels, model)
        _, trace = timed(
            OpenedModel(variant, "known", pool.image_shape, None).classifier, pool.image_shape
        )
        opened, settling = timed(OpenedModel.of(variant).settled, pool)
        classifier, again = timed(opened.classifier, pool.image_shape)
        accuracy = np.mean(classifier.logits_of(pool).argmax(1) == pool.labels)
        cost = settling + again - trace
        found = f"{pixels:<13} found {opened.pixels:<13} clean {accuracy:.1%}"
        print(f"{found}  {cost:.2f} s, {cost / whole:.1%}")


if __name__ == "__main__":
    run(*sys.argv[1:])
