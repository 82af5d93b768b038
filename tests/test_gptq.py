"""The Hessian and the solver, against plain dense arithmetic."""

import pytest
import torch

from subgraph_extract.calibration.bounds import IntegerBounds
from subgraph_extract.calibration.gptq import GPTQSolver, Regularization
from subgraph_extract.calibration.hessian import Hessian


@pytest.mark.parametrize("columns", [5, 500])
@pytest.mark.parametrize("centred", [False, True])
def test_the_hessian_is_the_dense_one(columns, centred):
    patches, residuals = torch.randn(2, 90, columns).double() + 1, torch.randn(2, 90, 3).double()
    hessian = Hessian(patches.new_zeros(2, 3, columns))
    for x, r in zip(patches.split(40, 1), residuals.split(40, 1), strict=True):
        hessian.add(x, r, r)
    hessian.close()
    x = patches - patches.mean(1, keepdim=True) if centred else patches
    torch.testing.assert_close(hessian.system(centred), (x.mT @ x, residuals.mT @ x))
    change, shift = torch.randn(2, 3, columns).double(), torch.randn(2, 3).double()
    errors = residuals - patches @ change.mT - shift[:, None]
    torch.testing.assert_close(hessian.error(change, shift), errors.square().sum(1))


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
    solver = GPTQSolver(weight, bounds, gram, torch.zeros_like(weight), 1, 0.0)
    damped = gram[0] + 0.01 * (gram[0].diag() + gram[0].diag().mean()).diag()
    solved = solver.solve(Regularization(0.01, 1.0))
    torch.testing.assert_close(solved[0], textbook_gptq(weight[0], damped, 0.3))
    swept = solver.solve(Regularization(0.01, 1.0), sweeps=2)
    first, second = (((w - weight) @ damped * (w - weight)).sum() for w in (solved, swept))
    assert second <= first
