import pytest
import torch
import torch.nn.functional as F

from apir.engine.loss_terms import LossTermTracker, as_one_batch


def masked_mean(x, y):
    return (x[:, 0] * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1)


LOSSES = [
    F.cross_entropy,
    lambda x, y: F.cross_entropy(x, y, weight=torch.arange(1.0, 5.0).double(), label_smoothing=0.1),
    lambda x, y: F.cross_entropy(x, y, reduction="sum"),
    lambda x, y: F.cross_entropy(x, y, reduction="sum") / len(x),
    lambda x, y: F.cross_entropy(x, x.softmax(1).flip(1)),
    lambda x, y: F.kl_div(x.log_softmax(1), x.softmax(1).flip(1), reduction="batchmean"),
    lambda x, y: F.cross_entropy(x, y).float() / 2 - 0.1 * F.mse_loss(x, x.flip(1)) + 4,
    lambda x, y: torch.tensor(0.3) * F.cross_entropy(x, y),
    lambda x, y: x.mean(0).sum(),
    lambda x, y: F.l1_loss(x[y > 0], x[y > 0] * 2),
    masked_mean,
]


def losses_of_batches(loss, x, y, sizes):
    batches = []
    for rows, labels in zip(x.split(sizes), y.split(sizes)):
        with LossTermTracker() as means:
            value = loss(rows, labels)
        batches.append((means.terms(value), len(rows)))
    return batches


@pytest.mark.parametrize("loss", LOSSES)
def test_batches_add_up_to_the_loss_of_all_rows(loss):
    torch.manual_seed(0)
    x = torch.randn(9, 4, dtype=torch.float64, requires_grad=True)
    y = torch.tensor([1, -100, 3, 0, -100, -100, 2, 2, -100])
    joined, expected = as_one_batch(losses_of_batches(loss, x, y, [4, 2, 3])), loss(x, y).double()
    torch.testing.assert_close(joined, expected, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (joined, expected)), rtol=1e-6, atol=1e-6)


def test_a_term_that_is_overwritten_is_still_told_apart():
    torch.manual_seed(0)
    x, y = torch.randn(7, 4, dtype=torch.float64), torch.tensor([0, 1, 2, -100, 3, -100, 1])

    def loss(x, y):
        total = x.square().mean()
        total *= 0.5
        total += 3 * F.cross_entropy(x, y)
        return total

    torch.testing.assert_close(as_one_batch(losses_of_batches(loss, x, y, [3, 4])), loss(x, y))
