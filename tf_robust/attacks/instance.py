"""RoCL's instance-wise attack, which needs no labels."""

import tensorflow as tf

from tf_robust.attacks.pgd import LossFn
from tf_robust.losses.contrastive import Contrastive, Embedded, unit
from tf_robust.network import LogitsFn


def instance_loss(embed: LogitsFn, loss: Contrastive, first: Embedded, second: Embedded) -> LossFn:
    """What drives an image away from its `second` view, and towards other images' views.

    The views' embeddings are fixed, so each step of an attack embeds the attacked images alone.
    """

    def climb(images: tf.Tensor) -> tf.Tensor:
        attacked = unit(embed(images))
        return loss.one_anchor(Embedded(attacked, attacked), [second], [first, second])

    return climb
