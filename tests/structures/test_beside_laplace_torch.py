"""The kernel structure and KFAC-reduce agree with laplace-torch, where that is installed."""

import oracle
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sublace

laplace = pytest.importorskip("laplace")


def theirs(model, data, likelihood, structure, **options):
    fitted = laplace.Laplace(model, likelihood, "all", structure, prior_precision=0.7, **options)
    fitted.fit(DataLoader(TensorDataset(*data), batch_size=5))
    return fitted


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_kernel_of_a_regression_over_all_examples_is_their_gp(outputs):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs)).double()
    x = torch.randn(24, 3, dtype=torch.float64)
    data = x[:20], model(x[:20]).detach() + 0.1 * torch.randn(20, outputs)
    ours = sublace.laplace(
        model, data, sublace.Gaussian(0.5), structure="kernel", prior_precision=0.7
    )
    gp = theirs(model, data, "regression", "gp", n_subset=20, sigma_noise=0.5)
    found = ours.predict(x[20:], covariance="joint").output_cov
    oracle.assert_exact(found, gp(x[20:], joint=True)[1])


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(4, 5, bias=False), nn.Linear(5, 3, bias=False)

    def forward(self, x):
        return self.head(self.layer(x).tanh().mean((1, 2)))


def pixels():
    first, last = nn.Conv2d(2, 3, 3, padding=1, bias=False), nn.Linear(48, 3, bias=False)
    return nn.Sequential(first, nn.Tanh(), nn.Flatten(), last)


@pytest.mark.parametrize("builder", [Tokens, pixels])
def test_kfac_reduce_is_theirs(builder):
    """There are no biases, which they give blocks of their own."""
    model, x = builder().double(), torch.randn(20, 2, 4, 4, dtype=torch.float64)
    data = x, torch.randint(3, (20,))
    ours = sublace.laplace(model, data, "categorical", structure="kfac_reduce", prior_precision=0.7)
    kron = theirs(
        model, data, "classification", "kron", asdl_fisher_kwargs={"kfac_approx": "reduce"}
    )
    oracle.assert_exact(ours.precision(), oracle.precision(kron.H_facs.to_matrix(), 0.7))
    oracle.assert_exact(ours.log_evidence(), kron.log_marginal_likelihood())
