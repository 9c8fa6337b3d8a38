"""Compares each pretrained backbone with PyTorch's, and times its fast path.

    python benchmarks/backbones.py [NAME ...]            # needs torch, timm and transformers
    python benchmarks/backbones.py --time [NAME ...]

The comparison covers the features, and their gradient with respect to the images. It prints the
norm of each difference as a share of the norm of PyTorch's result.
"""

import argparse
import functools
import time

import numpy as np
import tensorflow as tf

from tf_robust import models, runtime
from tf_robust.ground.rng import Rng
from tf_robust.network import Network

NAMES = (
    *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"),
    *("timm/convnext_pico.d1_in1k", "timm/convnext_tiny.fb_in1k"),
    *("facebook/dinov2-small", "google/vit-base-patch16-224"),
)
COMPARED_SHAPE = (112, 112, 3)
"""Patches of 14 and of 16 pixels both divide it, and no checkpoint was trained at it."""
TIMED_SHAPE = (96, 96, 3)


def in_pytorch(name, images):
    """The features of `images` by the publisher's library, and the gradient of their squares."""
    import torch

    if name.startswith("timm/"):
        import timm

        sized = {"img_size": images.shape[1]} if "patch" in name else {}
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0, **sized).eval()
        mean, deviation = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    else:
        import transformers

        encoder = transformers.AutoModel.from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        mean, deviation = processor.image_mean, processor.image_std

        def model(x):
            return encoder(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]

    x = torch.tensor(images, requires_grad=True)
    features = model(((x - torch.tensor(mean)) / torch.tensor(deviation)).permute(0, 3, 1, 2))
    (gradient,) = torch.autograd.grad(features.square().sum(), x)
    return features.detach().numpy(), gradient.numpy()


def in_tensorflow(function, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        features = function(images)
        loss = tf.square(features)
    return features, tape.gradient(loss, images)


def compare(name):
    images = np.random.default_rng(0).random((2, *COMPARED_SHAPE), np.float32)
    encoder = models.encoder_of(models.pretrained(COMPARED_SHAPE, 2, name=name))
    network, theirs = Network(encoder, COMPARED_SHAPE, head=False), in_pytorch(name, images)
    found = {
        "Keras": in_tensorflow(encoder, tf.constant(images)),
        "fast path": tf.function(lambda x: in_tensorflow(network.frozen(), x))(images),
    }
    for path, ours in found.items():
        gaps = [
            np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)
        ]
        print(f"{name}, {path}: features {gaps[0]:.0e}, gradient {gaps[1]:.0e}", flush=True)


def step(network, images):
    """The passes of one step of training against PGD-3, without the optimizer."""
    frozen = network.frozen()
    for _ in range(3):
        images += tf.sign(in_tensorflow(frozen, images)[1]) / 255
    with tf.GradientTape() as tape:
        loss = tf.square(network.training(images, Rng(0)))
    return tape.gradient(loss, network.model.trainable_weights)


def time_step(name):
    model, images = (
        models.pretrained(TIMED_SHAPE, 7, name=name),
        tf.random.uniform((32, *TIMED_SHAPE)),
    )
    steps, seconds = {}, {False: [], True: []}
    for fast in seconds:
        with runtime.Runtime(fast_path=fast) as chosen:
            network = Network(model, TIMED_SHAPE, chosen.dtype())
            traced = tf.function(functools.partial(step, network), autograph=False)
            steps[fast] = traced.get_concrete_function(images)
    for _ in range(3):
        for fast, times in seconds.items():
            start = time.process_time()
            steps[fast](images)
            times.append(time.process_time() - start)
    plain, fast = map(min, seconds.values())
    print(f"{name}: {plain:.2f} CPU seconds a step in Keras, {fast:.2f} on the fast path")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    for each in arguments.names:
        (time_step if arguments.time else compare)(each)
