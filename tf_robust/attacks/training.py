"""The attacks that training runs against patches and poses, and against several threats at once.

Each is called as `PGD` is, and is one function of static shape.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_robust.attacks.pgd import PGD, Attacked, LossFn, input_gradient, pgd20
from tf_robust.ground import rows
from tf_robust.ground.errors import InputError
from tf_robust.ground.rng import Rng
from tf_robust.runtime import parallel
from tf_robust.threats import Ball, Patch, Spatial, Threat, finite

_OVERSHOOT = 1.3
"""Poses are drawn from beyond the limits and clipped, because the worst tend to lie on them."""


@dataclasses.dataclass(frozen=True)
class WorstOfK:
    """Takes the worst of several random rotations and shifts (Engstrom et al. 2019).

    Attributes:
        steps: The number of poses drawn for each image. Each costs one forward pass.
    """

    threat: Spatial
    steps: int = 10

    def __post_init__(self) -> None:
        _check(self, Spatial, "Spatial(30, 0.1)")

    def __call__(
        self, loss_fn: LossFn, images: tf.Tensor, rng: Rng, *, scale: Any = 1.0, steps: Any = None
    ) -> Attacked:
        """A schedule may `scale` the limits, and ask for fewer `steps`."""
        count = tf.shape(images)[0]
        poses = rng.uniform([self.steps, count, 3], -_OVERSHOOT, _OVERSHOOT)
        poses = tf.clip_by_value(poses, -1.0, 1.0) * scale

        def draw(index: tf.Tensor, worst: tf.Tensor, most: tf.Tensor) -> tuple[tf.Tensor, ...]:
            moved = parallel.fuse(self.threat.posed)(images, poses[index])
            return _worse((worst, most), moved, loss_fn(moved))

        start = images, tf.fill([count], float("-inf"))
        worst, _ = _repeat(draw, start, self.steps if steps is None else steps)
        return Attacked(tf.stop_gradient(worst), tf.zeros(()))


@dataclasses.dataclass(frozen=True)
class PatchPGD:
    """Puts a square where the loss's gradient promises much, and climbs the loss inside it.

    The place is drawn at random, with a strong preference for the promising ones. If it were
    always the most promising, the model could learn to point the attack at a harmless place.

    Attributes:
        steps: The number of gradient steps. The first also chooses the place.
    """

    threat: Patch
    steps: int = 10

    def __post_init__(self) -> None:
        _check(self, Patch, "Patch(0.05)")

    def __call__(
        self, loss_fn: LossFn, images: tf.Tensor, rng: Rng, *, scale: Any = 1.0, steps: Any = None
    ) -> Attacked:
        """A schedule may `scale` the patch's opacity, and ask for fewer `steps`."""
        steps = self.steps if steps is None else steps

        def slope(points: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(points)
                loss = loss_fn(points)
            return input_gradient(tape, loss, points)

        # A divergence from the clean prediction is flat at the clean image, hence the noise.
        first = slope(tf.clip_by_value(images + 0.01 * rng.normal(tf.shape(images)), 0.0, 1.0))
        gains = self.threat.gains(finite(first), images)
        corners = self.threat.best_corners(gains * rng.uniform(tf.shape(gains)) ** 4)
        opacity = tf.cast(self.threat.covers(corners, images.shape[1:]), tf.float32) * scale

        def climb(index: tf.Tensor, content: tf.Tensor) -> tuple[tf.Tensor]:
            length = 0.6 * (1 - tf.cast(index, tf.float32) / tf.cast(steps, tf.float32))
            heading = tf.sign(finite(slope(images + opacity * (content - images))))
            return (tf.clip_by_value(content + length * heading, 0.0, 1.0),)

        start = rng.uniform(tf.shape(images)) + 0.5 * tf.sign(finite(first))
        start = tf.ensure_shape(tf.clip_by_value(start, 0.0, 1.0), images.shape)
        (content,) = _repeat(climb, (start,), steps - 1)
        patched = tf.clip_by_value(images + opacity * (content - images), 0.0, 1.0)
        nan_share = tf.reduce_mean(tf.cast(tf.math.is_nan(rows.total(first)), tf.float32))
        return Attacked(tf.stop_gradient(patched), nan_share)


Single = PGD | PatchPGD | WorstOfK


@dataclasses.dataclass(frozen=True)
class WorstAttack:
    """Runs several attacks, and keeps each image's worst outcome (Tramèr and Boneh 2019)."""

    attacks: tuple[Single, ...]

    @property
    def steps(self) -> int:
        return max(attack.steps for attack in self.attacks)

    def __call__(
        self, loss_fn: LossFn, images: tf.Tensor, rng: Rng, *, scale: Any = 1.0, steps: Any = None
    ) -> Attacked:
        best, nan_shares = (images, tf.fill(tf.shape(images)[:1], float("-inf"))), []
        for attack in self.attacks:
            own = None if steps is None else tf.minimum(steps, attack.steps)
            found = attack(loss_fn, images, rng, scale=scale, steps=own)
            best = _worse(best, found.images, loss_fn(found.images))
            nan_shares.append(found.nan_share)
        return Attacked(tf.stop_gradient(best[0]), tf.reduce_max(nan_shares))


Attack = Single | WorstAttack
AttackLike = Attack | Threat | Sequence[Attack | Threat]
"""An attack, a threat that stands for its usual attack, or a list of either."""


def as_attack(given: AttackLike) -> Attack:
    """The one attack that `given` stands for."""
    found: list[Single] = []
    for each in given if isinstance(given, list | tuple) and given else [given]:
        if isinstance(each, Attack):
            found += parts(each)
        elif isinstance(each, Ball):
            found.append(PGD(each))
        elif isinstance(each, Patch):
            found.append(PatchPGD(each))
        elif isinstance(each, Spatial):
            found.append(WorstOfK(each))
        else:
            raise InputError(
                "The attack must be like PGD(Linf(8 / 255)), a threat such as Patch(0.05), or a "
                f"list of those, not {each!r}."
            )
    return found[0] if len(found) == 1 else WorstAttack(tuple(found))


def parts(attack: Attack) -> tuple[Single, ...]:
    """The attacks on one threat each that `attack` is made of."""
    return attack.attacks if isinstance(attack, WorstAttack) else (attack,)


def for_validation(attack: Attack) -> Attack:
    """An attack of 20 steps on each of the same threats, however short `attack` is."""
    return as_attack(
        [
            pgd20(part.threat) if isinstance(part, PGD) else dataclasses.replace(part, steps=20)
            for part in parts(attack)
        ]
    )


def _check(attack: PatchPGD | WorstOfK, kind: type[Threat], example: str) -> None:
    name = type(attack).__name__
    if not isinstance(attack.threat, kind):
        raise InputError(f"{name} needs a threat such as {example}, not {attack.threat!r}.")
    if attack.steps < 1:
        raise InputError(f"{name} needs at least one step, not {attack.steps}.")


def _worse(
    best: tuple[tf.Tensor, tf.Tensor], images: tf.Tensor, loss: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each image and its loss, from whichever of the two versions has the higher loss."""
    higher = ~(loss <= best[1])
    return rows.select(higher, images, best[0]), tf.where(higher, loss, best[1])


def _repeat(body: Callable[..., Any], state: tuple[tf.Tensor, ...], count: Any) -> Any:
    """The state after `count` calls of `body(index, *state)`."""

    def step(index: tf.Tensor, *now: tf.Tensor) -> tuple[tf.Tensor, ...]:
        after = zip(body(index, *now), state, strict=True)
        return index + 1, *(tf.ensure_shape(new, old.shape) for new, old in after)

    start = (tf.constant(0), *state)
    return tf.while_loop(lambda index, *_: index < count, parallel.loop_body(step), start)[1:]
