"""The plain-torch forms of FBGEMM's optimizers, against torch's and against figures by hand."""

import pytest
import torch

from shardwise.training.optim import row_optimizers

OPTIONS = {"lr": 0.1, "eps": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.05}


def trained(cls, gradients, **options):
    weight = torch.linspace(-1, 2, gradients[0].numel()).view_as(gradients[0])
    optimizer = cls([weight], **options)
    for weight.grad in gradients:
        optimizer.step()
    return weight


def gradients(width=3):
    return list(torch.randn(4, 5, width, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    ("cls", "width"), [(row_optimizers.RowAdam, 3), (row_optimizers.PartialRowWiseAdam, 1)]
)
def test_adam_is_adamw_while_every_row_is_used(cls, width):
    torch.testing.assert_close(
        trained(cls, gradients(width), **OPTIONS),
        trained(torch.optim.AdamW, gradients(width), **OPTIONS),
    )


def one_step(cls, **options):
    weight = torch.tensor([[3.0, 4.0]])
    weight.grad = torch.tensor([[1.0, -7.0]])
    cls([weight], lr=0.1, **options).step()
    return (torch.tensor([3.0, 4.0]) - weight[0]).tolist()


def test_first_steps_by_hand():
    # The weights have a length of 5. The gradient has one of 5 * 2**0.5, and a mean square of 25.
    half = 0.5**0.5
    assert one_step(row_optimizers.PartialRowWiseAdam) == pytest.approx([0.02, -0.14], abs=1e-5)
    assert one_step(row_optimizers.LAMB) == pytest.approx([0.5 * half, -0.5 * half], abs=1e-5)
    along_gradient = pytest.approx([0.1 * half, -0.7 * half], abs=1e-5)
    assert one_step(row_optimizers.PartialRowWiseLAMB) == along_gradient
    assert one_step(row_optimizers.LarsSGD, eta=1.0) == along_gradient


@pytest.mark.parametrize(
    "name", ["RowAdam", "PartialRowWiseAdam", "LAMB", "PartialRowWiseLAMB", "LarsSGD"]
)
def test_a_row_with_no_gradient_stays_as_it_is(name):
    cls, (first, second, *_) = getattr(row_optimizers, name), gradients()
    first[0] = second[:2] = 0
    once, twice = (trained(cls, each, weight_decay=0.1) for each in ([first], [first, second]))
    assert torch.equal(once[:2], twice[:2])
    assert (once[2:] != twice[2:]).all()
