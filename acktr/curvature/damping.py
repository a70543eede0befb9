"""Adapts the damping by the rule of Levenberg and Marquardt (Martens and Grosse 2015, section 6.5).

    ρ = (L(θ + δ) − L(θ)) / (⟨∇, δ⟩ + ½ ⟨δ, F δ⟩)

ρ is how much of its promise a step δ has kept. Near 1, the quadratic model can be trusted further.
"""

from acktr import arrays
from acktr.arrays import Tensor
from acktr.curvature.fisher import Fisher
from acktr.kfac_utils import Vectors, inner

ADAPTATION_PERIOD = 5  # steps
_SHRINK = 0.95**ADAPTATION_PERIOD
_LEAST, _MOST = 1e-6, 1e3  # it is not adapted beyond these


def adapted_damping(
    damping: Tensor, fisher: Fisher, gradients: Vectors, steps: Vectors, loss_change: Tensor
) -> Tensor:
    """The damping after the `steps` δ, which have changed the loss of their batch by `loss_change`."""
    xp = arrays.of(damping)
    moved = zip(gradients, steps, fisher.multiply(steps, power=1), strict=True)
    promised = sum(inner(g, d) + inner(d, Fd) / 2 for g, d, Fd in moved if d is not None)
    rho, is_telling = loss_change / promised, promised < 0  # with momentum, a step may promise no gain
    is_good = is_telling & (rho > 3 / 4) & (damping > _LEAST)
    is_poor = is_telling & ~(rho >= 1 / 4) & (damping < _MOST)  # as is a loss that is not finite
    return xp.where(is_good, damping * _SHRINK, xp.where(is_poor, damping / _SHRINK, damping))
