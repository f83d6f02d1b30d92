"""Active learning: label the points of most epistemic variance (MacKay 1992), or random ones.

Most of the pool lies in one dense cluster, but the model is tested on the whole square.
"""

import torch
from torch import nn

import sublace

NOISE = 0.05
BUDGETS = range(10, 41, 5)


def truth(x):
    return (2 * x[:, :1]).sin() * x[:, 1:].cos() + x[:, 1:] / 2


def square(count):
    return 4 * torch.rand(count, 2) - 2


def most_uncertain(model, data, candidates, count):
    """One at a time, each as if those before it were labelled, so that the picks spread out."""
    posterior = sublace.subnetwork(model, data, sublace.Gaussian(NOISE), prior_precision=1.0)
    prediction = posterior.predict(candidates)
    picks = [int(prediction.epistemic.argmax())]
    while len(picks) < count:
        # A Gaussian likelihood's curvature ignores the label, so the prediction can stand in.
        posterior = posterior.update((candidates[picks[-1:]], prediction.mean[picks[-1:]]))
        variance = posterior.predict(candidates).epistemic
        picks.append(int(variance.index_fill(0, torch.tensor(picks), -1).argmax()))
    return torch.tensor(picks)


def at_random(model, data, candidates, count):
    return torch.randperm(len(candidates))[:count]


def errors(pick, seed):
    """The test RMSE at each budget. A seed gives both ways the same pool and first labels."""
    torch.manual_seed(seed)
    pool = torch.cat([0.4 * torch.randn(400, 2), square(100)])[torch.randperm(500)]
    labels, test = truth(pool) + NOISE * torch.randn(500, 1), square(1000)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    known = torch.arange(500) < BUDGETS.start
    for budget in BUDGETS:
        data = pool[known], labels[known]
        # This decay is a prior precision of one, as train counts the noise as one.
        options = {"epochs": 250, "learning_rate": 0.05, "weight_decay": NOISE**2 / budget}
        model = sublace.train(model, data, "gaussian", **options)
        with torch.no_grad():
            error = (model(test) - truth(test)).square().mean().sqrt()
        yield float(error)
        if budget < BUDGETS[-1]:
            unknown = (~known).nonzero()[:, 0]
            known[unknown[pick(model, data, pool[unknown], BUDGETS.step)]] = True


def main(seeds=5):
    results = [
        torch.tensor([list(errors(pick, seed)) for seed in range(seeds)])
        for pick in (most_uncertain, at_random)
    ]
    print(f"Test RMSE: the mean and its standard error over {seeds} seeds")
    print(f"{'labels':>6}{'epistemic':>18}{'random':>18}")
    for budget, *columns in zip(BUDGETS, *(result.T for result in results), strict=True):
        cells = (f"{each.mean():.3f} +- {each.std() / seeds**0.5:.3f}" for each in columns)
        print(f"{budget:>6}" + "".join(f"{cell:>18}" for cell in cells))


if __name__ == "__main__":
    main()
