"""Bayesian networks: how near a node comes to the truth, digit images, and a Poisson process."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from sklearn.datasets import load_digits

from studies import pages
from sublace.graphical import Autoencoder, BayesianNetwork, PoissonProcess

PAGE = "graphical.md"
ROWS, TRAINING_IMAGES, DRAWS = 3000, 1500, 300


def relations(seed: int) -> Iterator[tuple[str, dict, np.ndarray, np.ndarray]]:
    """A title, the parents, the column, and its true log density in each row."""
    random, normal = np.random.default_rng(seed), stats.norm.logpdf
    x, w, e = random.normal(size=(3, ROWS))
    yield "Linear", {"x": x, "w": w}, 2 * x - w + e / 2, normal(e) + np.log(2)
    yield "Sine", {"x": x}, np.sin(3 * x) + e / 10, normal(e) + np.log(10)
    yield "Product", {"x": x, "w": w}, x * w + e / 5, normal(e) + np.log(5)
    yield "Growing noise", {"x": x}, x + np.exp(x / 2) * e, normal(e) - x / 2
    y = np.exp(x + e / 2)
    yield "Log-normal", {"x": x}, y, normal(e) - np.log(y / 2)
    t = random.standard_t(3, ROWS)
    yield "Heavy tails", {"x": x}, x + t, stats.t.logpdf(t, 3)
    y = 3 * np.sign(w) + e
    yield "Two modes", {}, y, np.logaddexp(normal(y - 3), normal(y + 3)) - np.log(2)
    yield "Uniform", {}, random.random(ROWS), np.zeros(ROWS)


def nodes() -> None:
    rows = []
    BayesianNetwork({"x": []}).fit(pd.DataFrame({"x": np.arange(20.0)}))  # torch's late imports
    for (title, parents, y, _), (_, others, new, truth) in zip(
        *map(relations, (0, 1)), strict=True
    ):
        start = time.process_time()
        network = BayesianNetwork({"y": list(parents)}).fit(pd.DataFrame(parents | {"y": y}))
        seconds = time.process_time() - start
        found = network.log_prob(pd.DataFrame(others | {"y": new}), by_column=True)["y"]
        design, later = (np.column_stack([*p.values(), np.ones(ROWS)]) for p in (parents, others))
        weights, squares, *_ = np.linalg.lstsq(design, y, rcond=None)
        line = stats.norm.logpdf(new, later @ weights, np.sqrt(squares[0] / ROWS))
        rows.append(
            {
                "Relation": title,
                "Node chosen": network.summary().split(": ")[-1].rpartition(",")[0],
                "Nats lost": pages.estimate(truth - found, ".3f"),
                "By least squares": pages.estimate(truth - line, ".3f"),
                "Seconds": f"{seconds:.1f}",
            }
        )
    pages.table("graphical nodes", rows, PAGE)


def corruptions() -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    random, row = np.random.default_rng(0), np.arange(8)[:, None]
    return {
        "Clean": lambda image: image,
        "Noise of 4": lambda image: image + 4 * random.normal(size=image.shape),
        "Noise of 8": lambda image: image + 8 * random.normal(size=image.shape),
        "Top half only": lambda image: np.where(row < 4, image, np.nan),
        "Top quarter only": lambda image: np.where(row < 2, image, np.nan),
    }


def digits() -> None:
    images, random = load_digits(), np.random.default_rng(0)
    amount = 10 * images.target + 3 * random.normal(size=len(images.target))
    frame = pd.DataFrame({"image": list(images.images), "digit": images.target, "amount": amount})
    frame = frame.iloc[random.permutation(len(frame))]
    training, held_out, rows = frame[:TRAINING_IMAGES], frame[TRAINING_IMAGES:], []
    for kind in ("variational", "denoising"):
        kinds = {"image": Autoencoder(8, kind), "digit": "categorical"}
        network = BayesianNetwork({"digit": ["image"], "amount": ["digit"]}, kinds=kinds)
        network.fit(training)
        for title, corrupt in corruptions().items():
            found = []
            for seed, row in enumerate(held_out.itertuples()):
                drawn = network.sample(DRAWS, given={"image": corrupt(row.image)}, seed=seed)
                shares = drawn["digit"].value_counts(normalize=True)
                low, high = drawn["amount"].quantile([0.05, 0.95])
                right, covered = shares.index[0] == row.digit, low <= row.amount <= high
                found.append([right, shares.iloc[0], high - low, covered])
            right, sure, width, covered = np.array(found).T
            rows.append(
                {
                    "Autoencoder": kind.capitalize(),
                    "Image": title,
                    "Accuracy": f"{right.mean():.0%}",
                    "Confidence": f"{sure.mean():.0%}",
                    "Width of 90% interval": pages.estimate(width, ".1f"),
                    "Coverage": f"{covered.mean():.0%}",
                }
            )
        if kind == "variational":
            draw_digit(network, held_out[held_out["digit"] == 3].iloc[0])
    pages.table("graphical digits", rows, PAGE)


def draw_digit(network: BayesianNetwork, row: pd.Series) -> None:
    figure = Figure((10, 4.2), layout="constrained")
    above, below = figure.subplots(2, 5, sharey="row")
    for top, bottom, (title, corrupt) in zip(above, below, corruptions().items(), strict=True):
        image = corrupt(row["image"])
        top.imshow(image, cmap="gray_r", vmin=0, vmax=16)
        top.set(title=title, xticks=[], yticks=[], facecolor="mistyrose")
        drawn = network.sample(4000, given={"image": image})["amount"]
        bottom.hist(drawn, np.arange(-10, 101, 2), density=True)
        bottom.axvline(row["amount"], color="black", linestyle="--", linewidth=1, label="True")
        bottom.set(xlabel="Amount", title=f"Standard deviation {drawn.std():.0f}")
        bottom.title.set_fontsize("medium")
    below[0].set_ylabel("Density, given the image")
    below[0].legend(frameon=False)
    pages.figure("graphical-digits", figure)


def events() -> None:
    random, hours = np.random.default_rng(0), np.linspace(0, 24, 241)

    def rate(hour: np.ndarray, outage: bool) -> np.ndarray:
        day, evening = np.exp(-(((hour - 11) / 4) ** 2)), np.exp(-(((hour - 19) / 2.5) ** 2))
        return 0.1 + 0.8 * day + 0.9 * evening * outage

    def day(outage: bool) -> np.ndarray:
        times = np.sort(random.uniform(0, 24, random.poisson(2 * 24)))  # thinned from a rate of 2
        return times[2 * random.random(len(times)) < rate(times, outage)]

    def truth(times: np.ndarray) -> float:
        extra = 24 * (rate(hours, True) - rate(hours, False)).mean()
        odds = 0.25 * np.prod(rate(times, True) / rate(times, False)) * np.exp(-extra)
        return odds / (1 + odds)

    outages = random.random(1000) < 0.2
    frame = pd.DataFrame({"outage": outages, "calls": [day(each) for each in outages]})
    kinds = {"calls": PoissonProcess(0, 24, bins=12)}
    network = BayesianNetwork({"calls": ["outage"]}, kinds=kinds).fit(frame)
    figure = Figure((10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    for outage, colour in {False: "C0", True: "C1"}.items():
        times = np.concatenate([*network.sample(4000, do={"outage": outage})["calls"]])
        counts, edges = np.histogram(times, 12, (0, 24))
        name = "an outage" if outage else "no outage"
        left.stairs(counts / 8000, edges, baseline=None, color=colour, label=f"Sampled, {name}")
        left.plot(hours, rate(hours, outage), ":", color=colour, label=f"True, {name}")
    left.set(xlabel="Hour", ylabel="Calls an hour", xlim=(0, 24), ylim=(0, None))
    left.legend(frameon=False, loc="upper left")
    days = [day(number % 2 == 0) for number in range(40)]
    found = [network.sample(500, given={"calls": each})["outage"].mean() for each in days]
    right.plot([0, 1], [0, 1], color="grey", linewidth=1)
    right.scatter([truth(each) for each in days], found, s=14)
    right.set(xlabel="True probability of an outage", ylabel="Inferred from the day's calls")
    pages.figure("graphical-events", figure)


def report() -> None:
    nodes()
    digits()
    events()
