"""Bayes by Backprop (Blundell et al. 2015): layers whose weights are Gaussian."""

import math
from typing import Any

import keras
from keras import layers, ops


class Bayesian(layers.Layer):  # type: ignore[misc]
    """Gives a dense or convolution layer the kernel μ + softplus(ρ)·N(0, 1).

    Training draws a kernel for each batch, and adds the KL divergence from the prior to the loss.
    Inference uses μ, unless `sampling` is set.

    Args:
        examples: The size of the training set, among which the divergence is shared.
        prior: The standard deviation of the prior, whose mean is 0.
    """

    def __init__(self, *args: Any, examples: int, prior: float = 1.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self.examples, self.prior, self.sampling = examples, prior, False
        self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.rho = self.add_weight(self.kernel.shape, keras.initializers.Constant(-6.0), name="rho")

    def call(self, inputs: Any, training: bool = False) -> Any:
        kernel = self.kernel
        if training or self.sampling:
            deviation = ops.softplus(self.rho)
            kernel = kernel + deviation * keras.random.normal(kernel.shape, seed=self.seeds)
        if training:
            spread = (ops.square(deviation) + ops.square(self.kernel)) / (2 * self.prior**2)
            divergence = ops.sum(spread - ops.log(deviation) + (math.log(self.prior) - 0.5))
            self.add_loss(divergence / self.examples)
        dense = isinstance(self, layers.Dense)
        outputs = ops.matmul(inputs, kernel) if dense else self.convolution_op(inputs, kernel)
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    # Dense and Conv2D store their kernel and bias by name, and would leave ρ out.
    save_own_variables = layers.Layer.save_own_variables
    load_own_variables = layers.Layer.load_own_variables

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "examples": self.examples, "prior": self.prior}


class BayesianDense(Bayesian, layers.Dense):  # type: ignore[misc]
    """`Dense` with a Gaussian kernel."""


class BayesianConv2D(Bayesian, layers.Conv2D):  # type: ignore[misc]
    """`Conv2D` with a Gaussian kernel."""


_KINDS = {layers.Dense: BayesianDense, layers.Conv2D: BayesianConv2D}
for _kind in _KINDS.values():
    keras.saving.register_keras_serializable("tf_robust")(_kind)


def bayesian(model: keras.Model, examples: int, prior: float = 1.0) -> keras.Model:
    """A copy of a Sequential or functional `model` whose kernels are the means of Gaussians."""
    pairs = []

    def convert(layer: keras.Layer) -> keras.Layer:
        config = layer.get_config()
        if type(layer) in _KINDS:
            twin = _KINDS[type(layer)].from_config({**config, "examples": examples, "prior": prior})
        else:
            twin = type(layer).from_config(config)
        pairs.append((layer, twin))
        return twin

    copy = keras.models.clone_model(model, clone_function=convert, recursive=True)
    for layer, twin in pairs:
        for source, target in zip(layer.weights, twin.weights, strict=False):
            target.assign(source)
    return copy
