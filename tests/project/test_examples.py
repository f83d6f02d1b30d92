"""Every example runs, shrunk, with tiny stand-ins for the models and data that it downloads."""

import ast
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from torch import nn

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
WORDS = ["[PAD]", "[UNK]", "[END]", "the", "plot", "is", "good", "bad", "of", "films"]


def run(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def numbers(line):
    return [float(each) for each in re.findall(r"-?\d+\.\d+", line)]


def test_every_example_is_run_here():
    text = Path(__file__).read_text("utf-8")
    for path in EXAMPLES.glob("*.py"):
        assert f'run("{path.stem}")' in text or f'"{path.name}"' in text


def test_the_unet_is_least_sure_of_a_shape_it_never_saw(tmp_path):
    example = run("segmentation")
    picture = tmp_path / "segmentation.png"
    prediction, masks = example.main(size=32, examples=64, steps=200, path=picture)

    assert prediction.probs.shape == prediction.output_var.shape == (16, 3, 32, 32)
    assert prediction.epistemic.shape == masks.shape
    torch.testing.assert_close(prediction.probs.sum(1), torch.ones(masks.shape))

    known = (masks == example.DISC) | (masks == example.SQUARE)
    assert (prediction.probs.argmax(1) == masks)[known].float().mean() > 0.7
    unseen = prediction.epistemic[masks == example.CROSS].mean()
    assert unseen > 1.5 * prediction.epistemic[known].mean()
    assert unseen > 5 * prediction.epistemic[masks == example.BACKGROUND].mean()
    # Empty axes are grey throughout. Each column after the images is filled with colour.
    coloured = np.ptp(imread(picture)[..., :3], axis=2) > 0.01
    assert all(column.mean() > 0.15 for column in np.array_split(coloured, 4, axis=1)[1:])


def test_the_deep_image_prior_restores_a_photograph_and_ranks_its_errors(tmp_path):
    pytest.importorskip("skimage")
    example = run("deep_image_prior")
    rows = example.main(**example.QUICK, path=tmp_path / "restored.png")

    # The noisy image itself has 20 dB.
    for (task, prediction, scores), least in zip(rows.values(), (22, 12, 19), strict=True):
        assert prediction.epistemic.shape == task.classical.shape == (1, 3, 32, 32)
        assert scores["networks"] > least and scores["classical"] > least
        if task.scored.all():  # two holes are too few pixels to judge a map by
            assert scores["rank"] > 0.35 and scores["coverage"] > 0.7
    assert (np.ptp(imread(tmp_path / "restored.png")[..., :3], axis=2) > 0.01).mean() > 0.4


def test_an_untrained_cnn_knows_a_texture_wherever_it_lies(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBLACE_DATA", str(tmp_path))
    (tmp_path / "cifar10").mkdir()
    random = np.random.default_rng(0)
    tiles = random.uniform(0, 200, (10, 8, 8, 3))
    for name, count in ("train", 300), ("test", 100):
        labels, shifts = np.arange(count) % 10, random.integers(8, size=(count, 2))
        moved = [np.roll(tiles[n], shift, (0, 1)) for n, shift in zip(labels, shifts, strict=True)]
        images = np.tile(moved, (1, 2, 2, 1)) + random.uniform(0, 55, (count, 16, 16, 3))
        np.savez(tmp_path / "cifar10" / name, images=images.astype(np.uint8), labels=labels)
    example = run("random_features")
    results, alike = example.main(**example.QUICK, path=tmp_path / "kernels.png")

    pixels, features = results["pixels"][300], results["untrained CNN"][300]
    assert features["accuracy"] > 0.9 and pixels["accuracy"] < 0.6
    assert features["log_likelihood"] > pixels["log_likelihood"] + 0.5
    assert alike["untrained CNN"].float().mean() > alike["pixels"].float().mean()
    assert (tmp_path / "kernels.png").exists()


def test_active_learning_labels_the_most_uncertain_points_and_spreads_them(monkeypatch, capsys):
    example = run("active_learning")
    model, known, pool = nn.Linear(2, 1), 0.4 * torch.randn(10, 2), example.square(50)
    picks = example.most_uncertain(model, (known, example.truth(known)), pool, 4)
    seen, candidates = (nn.functional.pad(x, (0, 1), value=1).double() for x in (known, pool))
    free = torch.ones(50)
    for pick in picks:
        covariance = (seen.T @ seen / example.NOISE**2 + torch.eye(3)).inverse()
        assert pick == (free * (candidates @ covariance * candidates).sum(1)).argmax()
        seen, free[pick] = torch.cat([seen, candidates[pick, None]]), 0

    monkeypatch.setitem(example.main.__globals__, "BUDGETS", range(10, 16, 5))
    example.main(seeds=2)
    before, after = map(numbers, capsys.readouterr().out.splitlines()[2:])
    assert before[:2] == before[2:]  # both ways start from the same labels
    assert after[0] < min(before[0], after[2])


@pytest.fixture
def reviews(tmp_path, monkeypatch):
    """Write small files of reviews, and return the `transformers` whose tokenizer reads them."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("SUBLACE_DATA", str(tmp_path))
    pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    (tmp_path / "sst2").mkdir()
    rows = [f"the {'plot ' * (n % 3)}is {('bad', 'good')[n % 2]}\t{n % 2}" for n in range(20)]
    for name in ("train", "test", "shift-amazon", "shift-yelp"):
        (tmp_path / "sst2" / f"{name}.tsv").write_text("\n".join(["sentence\tlabel", *rows]))
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="[PAD]",
        eos_token="[END]",
        model_input_names=["input_ids", "attention_mask"],
    )
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    return transformers


def assert_over_the_adapter(example):
    adapter = [name for name, _ in example.model.named_parameters() if "lora_" in name]
    assert adapter and sorted(example.posterior.subset.names) == sorted(adapter)


def test_the_sentiment_example_scores_an_adapter_on_each_file(reviews, monkeypatch, capsys):
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    config = reviews.DistilBertConfig(vocab_size=len(WORDS), **sizes)
    loader = reviews.AutoModelForSequenceClassification
    monkeypatch.setattr(loader, "from_pretrained", lambda _: loader.from_config(config))
    example = run("sentiment")
    assert_over_the_adapter(example)

    rows = [numbers(line) for line in capsys.readouterr().out.splitlines()[-6:]]
    assert [len(row) for row in rows] == [3] * 6
    with torch.no_grad():  # all four files hold the same reviews
        losses = [example.model.eval()(**b).loss * len(b["labels"]) for b in example.train]
    for network, posterior in zip(rows[::2], rows[1::2], strict=True):
        assert network[1] == pytest.approx(-float(sum(losses)) / 20, abs=1e-3)
        assert posterior[0] == network[0] and posterior[1] != network[1]


def test_the_next_token_example_prints_the_networks_token_for_each_prompt(
    reviews, monkeypatch, capsys
):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.5}
    config = reviews.GPT2Config(vocab_size=len(WORDS), bos_token_id=2, eos_token_id=2, **sizes)
    loader = reviews.AutoModelForCausalLM
    monkeypatch.setattr(loader, "from_pretrained", lambda _: loader.from_config(config))
    example = run("next_token")
    assert_over_the_adapter(example)

    lines = capsys.readouterr().out.splitlines()[-len(example.PROMPTS) :]
    for prompt, line in zip(example.PROMPTS, lines, strict=True):
        logits = example.model.eval()(**example.tokenizer(prompt, return_tensors="pt")).logits
        assert line.startswith(prompt) and repr(WORDS[logits[0, -1].argmax()]) in line
        probability, entropy, epistemic = numbers(line)
        assert 1 / len(WORDS) < probability < 1 and 0 < epistemic < entropy < math.log(len(WORDS))


class TinyResNet(nn.Module):
    """As much of a timm model as the example uses."""

    def __init__(self, name, pretrained, num_classes):
        super().__init__()
        self.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 4, stride=32), nn.BatchNorm2d(16), nn.ReLU())
        self.fc = nn.Linear(16, num_classes)

    def forward_features(self, images):
        return self.stem(images)

    def forward_head(self, maps):
        return self.fc(maps.mean((2, 3)))

    def forward(self, images):
        return self.forward_head(self.forward_features(images))


@pytest.fixture
def colours(tmp_path, monkeypatch):
    """Write small files of images, and put a tiny network in the place of timm's."""
    monkeypatch.setenv("SUBLACE_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=TinyResNet))
    # Each known class is a strong colour, and the others are grey.
    colours = 200 * np.array(
        [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1]] + [[0.5] * 3] * 5
    )
    random, labels = np.random.default_rng(0), np.arange(60) % 10
    (tmp_path / "cifar10").mkdir()
    for name in ("train", "test"):
        images = colours[labels, None, None] + random.uniform(0, 55, (60, 8, 8, 3))
        np.savez(tmp_path / "cifar10" / name, images=images.astype(np.uint8), labels=labels)


def test_the_resnet_example_is_less_sure_of_unseen_classes(colours, capsys):
    example = run("resnet")

    assert list(example.posterior.subset.names) == ["fc.weight", "fc.bias"]
    network, posterior = map(numbers, capsys.readouterr().out.splitlines()[-2:])
    for accuracy, _, confidence, on_unseen, auroc in (network, posterior):
        assert accuracy == 1 and on_unseen < confidence and auroc > 0.9
    assert posterior[3] < network[3]


@pytest.mark.filterwarnings("ignore")  # the exporter's own, and that the stand-ins are untrained
@pytest.mark.parametrize("name", ["distilbert", "resnet"])
def test_onnx_runtime_serves_both_models(name, reviews, colours, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    config = reviews.DistilBertConfig(vocab_size=len(WORDS), **sizes)
    loader = reviews.AutoModelForSequenceClassification
    monkeypatch.setattr(loader, "from_pretrained", lambda _: loader.from_config(config))
    example = run("serve_onnx")
    module, inputs = getattr(example, name)(tmp_path)
    assert example.serve(module, inputs, tmp_path / "model.onnx")[0] < 1e-3


def test_two_processes_fit_one_posterior_to_all_the_digits():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [*command, EXAMPLES / "several_devices.py"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("over 1,000 examples") == 1  # each rank had 500, and one prints
    network, posterior = map(ast.literal_eval, re.findall(r"\{.*\}", result.stdout))
    assert posterior["accuracy"] == network["accuracy"] > 0.85
    assert posterior["log_likelihood"] > network["log_likelihood"]
