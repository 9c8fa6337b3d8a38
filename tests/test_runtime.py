"""The choices of device, precision, compilation and batch size, and the GPU's path."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_robust import PGD, InputError, Linf, Madry, Runtime, evaluate, export, models, optimizers
from tf_robust.network import Network, OpenedModel
from tf_robust.runtime import hardware, parallel

from . import helpers

IMAGES, LABELS = helpers.blobs(24)


@pytest.fixture
def gpu(monkeypatch):
    """The real GPU if there is one, and otherwise the GPU's path on the CPU."""
    if not tf.config.list_physical_devices("GPU"):
        monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    with Runtime():
        yield


def test_a_convolutional_model_trains_is_attacked_and_exports_on_the_gpus_path(gpu, tmp_path):
    model, threat = helpers.convnet(), Linf(0.1)
    trainer = Madry(model, PGD(Linf(0.03), 2))
    trainer.compile(optimizers.Muon(0.05, adam_ratio=0.5))
    trainer.fit(IMAGES, LABELS, 8, epochs=6, verbose=0)
    assert trainer.jit_compile
    with Runtime(xla=False, fast_path=False):
        plain = evaluate(model, IMAGES, LABELS, threat, suite="pgd")
    assert plain.clean_accuracy == 1 > plain.robust_accuracy
    for suite in ("fast", "standard"):
        (found,) = evaluate(model, IMAGES, LABELS, threat, suite=suite).threats
        assert not found.robust[~plain.threats[0].robust].any()
    served = tf.saved_model.load(export(model, tmp_path)).signatures["serving_default"]
    np.testing.assert_equal(np.argmax(served(images=IMAGES)["logits"], 1), LABELS)


def test_a_model_that_xla_cannot_compile_runs_as_a_plain_graph(gpu):
    inner, images, labels = helpers.linear_problem(classes=2, count=8)
    resize = keras.layers.Lambda(lambda x: tf.image.resize(x, (4, 4), "bicubic"))
    model = keras.Sequential([keras.Input((4, 4, 3)), resize, inner])
    truth = helpers.exact_distances(inner, images, labels, "linf")
    threat = Linf(helpers.splitting_radius(truth))
    (found,) = evaluate(model, images, labels, threat, suite="pgd").threats
    assert 0 < found.robust.sum() < 8
    assert found.robust[truth > threat.epsilon].all()
    trainer = Madry(model, PGD(threat, 1))
    trainer.compile()
    trainer.fit(images, labels, verbose=0)
    assert (trainer.step, trainer.jit_compile) == (1, False)


def test_batches_fit_the_model_and_the_gpus_memory(gpu, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_memory", lambda: 16 << 30)
    shape = (224, 224, 3)
    narrow, wide = (
        OpenedModel.of(models.small_cnn(shape, 2, filters=(width,)), "0-1").classifier(shape)
        for width in (4, 128)
    )
    assert 100 < wide.batch_size < narrow.batch_size / 2
    # The first convolution's outputs alone, and their gradients, must fit.
    assert wide.batch_size * 112 * 112 * 128 * 4 * 2 < 16 << 30
    assert Runtime(eval_batch_size=7).images_at_once(shape) == 7


def test_a_batch_shrinks_until_it_fits():
    sizes = []

    def double(batch, offset):
        sizes.append(len(batch["x"]))
        if sizes[-1] > 5:
            raise tf.errors.ResourceExhaustedError(None, None, "Out of memory")
        return 2 * batch["x"] + offset

    shrinking = parallel.Shrinking(double)
    for _ in range(2):
        np.testing.assert_equal(shrinking({"x": np.arange(20)}, 1), 2 * np.arange(20) + 1)
    assert sizes == [20, 10] + [5] * 8


def test_float32_is_not_tf32_in_training_or_in_attacks():
    def uses_tf32(*_):
        return np.array([tf.config.experimental.tensor_float_32_execution_enabled()])

    seen, trainer = [], Madry(helpers.linear(3, helpers.SHAPE), PGD(Linf(0.1), 1))
    trainer.compile("sgd")
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.extend(uses_tf32()))
    trainer.fit(IMAGES, LABELS, verbose=0, callbacks=[watch])
    with Runtime(xla=False):
        compiled = parallel.Compiled(lambda _: tf.numpy_function(uses_tf32, [], tf.bool))
    assert [*seen, *compiled(np.zeros(4))] == [False] * 3
    assert uses_tf32()


def test_without_the_fast_path_a_model_runs_its_own_float32_code():
    model = helpers.convnet()
    with Runtime(precision="bfloat16", fast_path=False) as chosen:
        network = Network(model, helpers.SHAPE, chosen.dtype())
        ours = tf.function(network.frozen())(IMAGES / np.float32(255))
    np.testing.assert_equal(ours.numpy(), tf.function(model)(IMAGES / np.float32(255)).numpy())
    assert Runtime(precision="float32").dtype("bfloat16") == tf.float32


@pytest.mark.skipif(tf.config.list_physical_devices("GPU"), reason="TensorFlow can use the GPU")
def test_an_nvidia_gpu_that_tensorflow_cannot_use_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(hardware, "_WSL_DRIVER", tmp_path / "none")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    for kind, noticed in (("0x040300", False), ("0x030200", True)):
        (card / "class").write_text(kind)
        assert hardware.has_unusable_gpu() == noticed
    with pytest.raises(InputError, match="device='gpu' was asked for"), Runtime(device="gpu"):
        pass


@pytest.mark.parametrize(
    ("name", "value", "fast"),
    [
        ("TF_ENABLE_ONEDNN_OPTS", "1", True),
        ("TF_ENABLE_ONEDNN_OPTS", "false", False),
        ("ONEDNN_MAX_CPU_ISA", "avx512_core_bf16", True),
        ("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI", False),
        ("DNNL_MAX_CPU_ISA", "AVX2", False),
    ],
)
def test_bfloat16_needs_onednn_and_its_instructions(name, value, fast, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value})
    monkeypatch.setattr(hardware, "_gpu_details", list)
    monkeypatch.setattr(hardware, "_cpu_details", lambda: "avx2 avx512_bf16")
    assert hardware.has_fast_bfloat16() == fast
    monkeypatch.setattr(hardware, "_cpu_details", lambda: "avx2")
    assert not hardware.has_fast_bfloat16()


@pytest.mark.parametrize(
    ("cpu", "limit", "fast"),
    [
        ("AuthenticAMD avx512_bf16", "", True),
        ("GenuineIntel avx512_bf16", "", False),
        ("GenuineIntel avx512_bf16 amx_bf16", "", True),
        ("GenuineIntel avx512_bf16 amx_bf16", "AVX512_CORE_BF16", False),
    ],
)
def test_bfloat16_on_intel_needs_amx(cpu, limit, fast, monkeypatch):
    monkeypatch.setattr(os, "environ", {"ONEDNN_MAX_CPU_ISA": limit})
    monkeypatch.setattr(hardware, "_gpu_details", list)
    monkeypatch.setattr(hardware, "_cpu_details", lambda: cpu)
    assert hardware.has_fast_bfloat16() == fast


_CHURN = """
import os, resource, threading, tf_robust.cli.main

def churn():
    for _ in range(10):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        len([b"x" * (4 << 20) for _ in range(30)])
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    print(faults < 10, os.environ["TF_ENABLE_ONEDNN_OPTS"])

try:
    tf_robust.cli.main.main()
finally:
    threading.Thread(target=churn).start()
"""


@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="Needs x86 glibc"
)
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, "True 1"),
        ({"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TOP_PAD_": "0"}, "False 1"),
        ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "True 0"),
    ],
)
def test_a_command_keeps_freed_memory_and_turns_onednn_on_unless_told_otherwise(own, expected):
    printed = subprocess.check_output(
        [sys.executable, "-c", _CHURN], env=own, cwd=Path(__file__).parents[1], text=True
    )
    assert printed.splitlines()[-1] == expected
