"""Pretrained backbones by name, and the fast path for their layers."""

from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

from tf_robust import InputError, export, models
from tf_robust.ground.rng import Rng
from tf_robust.network import Network, formulas
from tf_robust.network.gradients import Repaired
from tf_robust.recipes.recipe import Recipe
from tf_robust.runs.folder import RunFolder
from tf_robust.runs.inputs import open_inputs

from . import made_up

SHAPE = (32, 40, 3)
IMAGES = np.random.default_rng(0).random((2, *SHAPE), np.float32)
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def built(architecture, images=IMAGES, **options):
    features = made_up.write(Path("mine"), architecture, images, **options)
    return models.pretrained(images.shape[1:], 3, name="mine"), features


@pytest.fixture
def downloads(monkeypatch):
    """Serves the folders in hub/ as the Hub, and lists the revisions that were asked for."""
    revisions = []

    def download(repository, file, revision):
        revisions.append(revision)
        return Path("hub", repository, file).resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return revisions


def opened(**keywords):
    data = np.uint8(np.random.default_rng(0).random((12, *SHAPE)) * 255), np.arange(12) % 2
    recipe = Recipe({"data": [data], **keywords})
    return open_inputs(recipe.experiment(), RunFolder("run"))


@pytest.mark.parametrize("architecture", made_up.NETWORKS)
def test_each_layout_gives_the_features_of_its_definition(architecture):
    model, features = built(architecture)
    np.testing.assert_allclose(models.encoder_of(model)(IMAGES), features, atol=2e-5)
    assert models.last_dense(model).units == 3


@pytest.mark.parametrize("architecture", ["convnext_pico", "vit_tiny_patch8_24"])
def test_a_backbone_takes_grey_images_and_is_stored_in_stock_layers(architecture):
    model, features = built(architecture, IMAGES[..., :1])
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    np.testing.assert_allclose(models.encoder_of(loaded)(IMAGES[..., :1]), features, atol=2e-5)
    assert all(type(layer).__module__.startswith("keras.") for layer in loaded.operations)


@pytest.mark.parametrize(
    ("architecture", "shape"), [("vit_tiny_patch8_24", (30, 43, 3)), ("convnext_pico", (28, 40, 3))]
)
def test_a_size_that_does_not_fit_is_resized_and_loses_no_pixels(architecture, shape):
    whole, _ = built(architecture)
    model, images = models.pretrained(shape, 3, name="mine"), np.random.rand(2, *shape)
    expected = models.encoder_of(whole)(tf.image.resize(images, SHAPE[:2]))
    np.testing.assert_allclose(models.encoder_of(model)(images), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": lambda w: w.new("reg_token", 1, 4, 12)}, "no place for reg_token"),
        ({"edit": lambda w: w.pop("blocks.0.norm1.bias")}, "lacks the weight blocks.0.norm1.bias"),
        ({"edit": lambda w: w.new("blocks.0.attn.qkv.bias", 5)}, "blocks.0.attn.qkv has weights"),
        ({"edit": lambda w: w.new("pos_embed", 1, 9, 12)}, "pos_embed is not for a class token"),
        ({"global_pool": "avg"}, "pooled by 'avg'"),
        ({"model_args": {"global_pool": "token", "act_layer": "silu"}}, r"sets act_layer\."),
        ({"pretrained_cfg": {}}, "must give mean and std"),
    ],
)
def test_a_checkpoint_is_never_loaded_in_part(options, message):
    with pytest.raises(models.BackboneError, match=message):
        built("vit_tiny_patch8_24", **options)


def test_names_on_the_hub_are_pinned_and_local_paths_come_first(downloads):
    name = "timm/convnext_pico.d1_in1k"
    made_up.write(Path("hub", name), "vit_tiny_patch8_24", IMAGES)
    opened(gin_param=[f"Experiment.model = '{name}'"])
    opened(model=f"{name}@v2")
    assert [len(revision) for revision in downloads] == [40, 40, 2, 2]
    made_up.write(Path(name), "vit", IMAGES)
    assert opened(model=name).network.model.name == "pretrained_vit"
    assert len(downloads) == 4
    assert models.is_pretrained(name)
    assert not models.is_pretrained("resnet18")


@pytest.mark.parametrize(
    ("name", "message", "asks"),
    [
        ("timm/absent", "no local path, and its config.json could not be downloaded", 1),
        ("runs/absent", "does not exist", 0),
        ("absent/model.keras", "does not exist", 0),
        ("runs/other", "architecture in its config.json is resnetblur50", 0),
        ("runs/cut", "cannot be read as a safetensors file", 0),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_message(name, message, asks, downloads):
    for folder, architecture in (("runs/other", "resnetblur50"), ("runs/cut", "resnet18")):
        Path(folder).mkdir(parents=True)
        Path(folder, "model.safetensors").write_bytes(b"cut")
        config = f'{{"architecture": "{architecture}", "mean": 0.5, "std": 0.5}}'
        Path(folder, "config.json").write_text(config)
    with pytest.raises(InputError, match=message) as caught:
        opened(model=name)
    assert "\n" not in str(caught.value)
    assert len(downloads) == asks


def test_a_transformer_with_its_gelu_exports_to_onnx():
    model, _ = built("vit_tiny_patch8_24")
    session = onnxruntime.InferenceSession(export(model, "model.onnx", pixels="0-1"))
    np.testing.assert_allclose(session.run(None, {"images": IMAGES})[0], model(IMAGES), atol=1e-4)


def test_the_released_resnet_takes_a_bare_file_and_imagenet_statistics():
    features = made_up.write(Path("mine"), "resnet18", IMAGES)
    model = models.pretrained_resnet18(SHAPE, 3, repository="mine/model.safetensors")
    images = (IMAGES - made_up.MEAN) / made_up.STD * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]
    np.testing.assert_allclose(models.encoder_of(model)(images), features, atol=2e-5)


def test_a_run_knows_a_backbone_by_its_weights():
    made_up.write(Path("one"), "vit_tiny_patch8_24", IMAGES)
    made_up.write(Path("two"), "vit_tiny_patch8_24", IMAGES, lambda w: w.new("norm.bias", 12))
    one, again, two = (opened(model=name).identity() for name in ("one", "one", "two"))
    assert one == again != two


def test_a_new_head_averages_tokens():
    tokens = keras.Sequential(
        [keras.Input(SHAPE), layers.Reshape((-1, 3)), layers.LayerNormalization()]
    )
    model = models.with_new_head(tokens, 4)
    expected = models.last_dense(model)(np.mean(tokens(IMAGES), 1))
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5)


def mixed():
    """Every layer that the backbones brought to the fast path, in each of its forms."""
    images = keras.Input(SHAPE)
    x = layers.LayerNormalization(center=False)(layers.Conv2D(8, 3, 3)(images))
    x = layers.LayerNormalization(axis=1)(layers.DepthwiseConv2D(7, padding="same")(x))
    x = layers.DepthwiseConv2D((7, 4), padding="same")(layers.Conv2D(8, 2, 2)(x))
    x = layers.DepthwiseConv2D(1)(layers.Dense(8)(layers.Dense(12, "gelu")(x)))
    x = layers.DepthwiseConv1D(1, use_bias=False)(layers.Reshape((-1, 8))(x))
    x = layers.Activation("gelu")(x + layers.MultiHeadAttention(2, 4)(x, x))
    model = keras.Model(images, layers.Dense(3)(layers.Flatten()(x)))
    rng = np.random.default_rng(0)
    model.set_weights([w + rng.normal(0, 0.1, w.shape) for w in model.get_weights()])
    return model


def with_gradients(function, weights=()):
    with tf.GradientTape() as tape:
        tape.watch(images := tf.constant(IMAGES))
        logits = function(images)
        loss = logits * [1, -2, 0.5]
    gradients = tape.gradient(loss, [images, *weights])
    return (
        logits,
        gradients[0],
        *([tf.concat([tf.reshape(g, [-1]) for g in gradients[1:]], 0)] if weights else []),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 1e-4), (tf.bfloat16, 0.1)])
def test_the_fast_path_gives_the_answers_and_gradients_of_keras(dtype, tolerance):
    model = mixed()
    network, weights = Network(model, SHAPE, dtype), model.trainable_weights

    @tf.function(autograph=False)
    def fast():
        training = with_gradients(lambda x: network.training(x, Rng(0)), weights)
        return *training, *with_gradients(network.frozen())

    expected = with_gradients(model, weights)
    for ours, theirs in zip(fast(), expected + expected[:2], strict=True):
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)
    operations = fast.get_concrete_function().graph.get_operations()
    assert dtype in {op.outputs[0].dtype for op in operations if op.type == "Einsum"}


def test_the_repaired_gradient_is_exact_without_blur_and_points_the_same_way_with_it():
    model = mixed()
    network, slope = Network(model, SHAPE), tf.constant([[1, -2, 0.5]] * 2)

    @tf.function(autograph=False)
    def repaired(softness):
        return Repaired()(network.frozen(), tf.constant(IMAGES), softness)[1](slope)

    _, expected = with_gradients(model)
    for softness, tolerance in ((0.0, 1e-4), (0.5, 0.5)):
        error = np.linalg.norm(repaired(tf.constant(softness)) - expected)
        assert error < tolerance * np.linalg.norm(expected)


@given(*[st.integers(1, 7)] * 4)
def test_a_depthwise_convolution_is_its_matrices(height, width, down, across):
    inputs, kernel = tf.random.normal((2, height, width, 3)), tf.random.normal((down, across, 3, 1))
    found = formulas.by_matrices(inputs, formulas.as_matrices(kernel, height, width))
    expected = tf.nn.depthwise_conv2d(inputs, kernel, [1] * 4, "SAME")
    np.testing.assert_allclose(found, expected, atol=1e-4)
