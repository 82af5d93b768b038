"""The Hessian and the solver, against plain dense arithmetic."""

import pytest
import torch

from subgraph_extract.optimize.bounds import IntegerBounds
from subgraph_extract.optimize.gptq import NormalEquations, Regularization
from subgraph_extract.optimize.hessian import Blocking, Hessian


@pytest.mark.parametrize("columns", [5, 500])
@pytest.mark.parametrize("centred", [False, True])
def test_the_hessian_is_the_dense_one(columns, centred):
    patches, residuals = torch.randn(2, 90, columns).double() + 1, torch.randn(2, 90, 3).double()
    hessian = Hessian(patches.new_zeros(2, 3, columns))
    for x, r in zip(patches.split(40, 1), residuals.split(40, 1), strict=True):
        hessian.add(x, r)
    hessian.close()
    x = patches - patches.mean(1, keepdim=True) if centred else patches
    torch.testing.assert_close(hessian.system(centred), (x.mT @ x, residuals.mT @ x))
    change = torch.randn(2, 3, columns).double()
    torch.testing.assert_close(
        hessian.mean_error(change), (residuals - patches @ change.mT).mean(1)
    )


def textbook_gptq(weight, hessian, scale):
    """Round the strongest input's column, and solve for the rest again."""
    result, free = weight.clone(), hessian.diag().argsort(descending=True).tolist()
    while free:
        inverse = hessian[free][:, free].inverse()
        rounded = (result[:, free[0]] / scale).round().clamp(-8, 7) * scale
        result[:, free] -= (result[:, free[0]] - rounded)[:, None] * inverse[0] / inverse[0, 0]
        free.pop(0)
    return result


def test_the_solver_is_gptq():
    x = torch.randn(400, 150).double().cumsum(1)
    weight, gram = torch.randn(1, 6, 150).double(), (x.T @ x)[None]
    bounds = IntegerBounds(*(torch.full_like(weight, value) for value in (0.3, -8, 7)))
    equations = NormalEquations(weight, gram, torch.zeros_like(weight), Blocking(), 0.0)
    solver = equations.solver(Regularization(0.01, 1.0))
    damped = gram[0] + 0.01 * (gram[0].diag() + gram[0].diag().median()).diag()
    torch.testing.assert_close(solver.round(bounds)[0], textbook_gptq(weight[0], damped, 0.3))
    nearest = (weight / 0.3).round().clamp(-8, 7) * 0.3
    errors = nearest - weight
    torch.testing.assert_close(solver.cost(nearest), (errors @ damped * errors).sum(2))
    assert (solver.cost(solver.descend(nearest, bounds)) < solver.cost(nearest)).all()


def test_compensation_aims_at_the_least_squares_weight():
    x, residuals = torch.randn(1, 300, 20).double(), torch.randn(1, 300, 4).double()
    equations = NormalEquations(
        torch.zeros(1, 4, 20).double(), x.mT @ x, residuals.mT @ x, Blocking(), 0.0
    )
    ideal = equations.solver(Regularization(0.0, 1.0)).ideal
    torch.testing.assert_close(ideal, torch.linalg.lstsq(x, residuals).solution.mT)
