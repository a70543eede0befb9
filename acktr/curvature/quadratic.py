"""Chooses the rate and the momentum from the loss's quadratic model (Martens and Grosse 2015, section 7).

    δ = α Δ + μ δ₀                          Δ = F⁻¹∇ is the new direction, and δ₀ the last step
    M(δ) = ⟨∇, δ⟩ + ½ ⟨δ, (F + λ I) δ⟩      here F is the batch's exact Fisher matrix, and not the blocks'

M is least where (α, μ) solves a 2×2 system, whose entries need only two products with the Jacobian.
"""

from collections.abc import Callable, Sequence

from acktr import arrays
from acktr.arrays import Tensor
from acktr.kfac_utils import Vectors, inner

# The products ⟨u, F v⟩ among some directions, as a matrix.
ExactProducts = Callable[[Sequence[Vectors]], Sequence[Sequence[Tensor]]]

_PARALLEL = 1e-4  # below this squared sine, two directions count as one


def best_combination(
    gradients: Vectors, new: Vectors, last: Vectors, products: ExactProducts, damping: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The α and μ at which M(−α new − μ last) is least, and ⟨δ, (F + λ I) δ⟩ there. All vectors are dense."""
    xp, directions = arrays.of(damping), (new, last)

    def dot(left: Vectors, right: Vectors) -> Tensor:
        return sum(inner(u, v) for u, v in zip(left, right, strict=True) if u is not None and v is not None)

    exact = products(directions)
    a, b, c = (exact[i][j] + damping * dot(directions[i], directions[j]) for i, j in ((0, 0), (0, 1), (1, 1)))
    along_new, along_last = dot(gradients, new), dot(gradients, last)
    # Eliminating α leaves the part of the last step that the new direction does not span.
    overlap = xp.divide_or_zero(b, a)
    rest = c - overlap * b
    mu = xp.divide_or_zero(along_last - overlap * along_new, xp.where(rest > _PARALLEL * c, rest, 0))
    alpha = xp.divide_or_zero(along_new - mu * b, a)
    return alpha, mu, alpha * along_new + mu * along_last
