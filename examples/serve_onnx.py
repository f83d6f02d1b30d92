"""DistilBERT and ResNet-18, each with its uncertainty, as one file that ONNX Runtime serves."""

import csv
import os
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.nn.functional import cross_entropy, interpolate

import sublace

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = 400


def distilbert(folder):
    """Return the exact module of a posterior over the last layer, and seven new sentences."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)

    def read(name, count):
        with open(folder / "sst2" / f"{name}.tsv", encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
        tokens = tokenizer([row["sentence"] for row in rows], padding=True, return_tensors="pt")
        inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
        return inputs, torch.tensor([int(row["label"]) for row in rows])

    train, held_out = read("train", ROWS), read("test", ROWS)
    posterior = sublace.laplace(
        model, train, "categorical", subset="last_layer", validation=held_out
    )
    new = read("shift-amazon", 7)[0]
    return posterior.to_module(new), new


def resnet(folder):
    """Return the distilled module of a posterior over all the weights, and seven new images."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ["mean", "std"])

    def read(name, count):
        with np.load(folder / "cifar10" / f"{name}.npz") as file:
            images, labels = (torch.tensor(file[key][:count]) for key in ("images", "labels"))
        images = interpolate(images.permute(0, 3, 1, 2) / 255, 64, mode="bilinear")
        return (images - mean) / std, labels

    train, (images, labels) = read("train", ROWS), read("test", ROWS // 2)
    with torch.no_grad():
        maps = model.forward_features(train[0])
    optimiser = torch.optim.Adam(model.fc.parameters(), lr=0.02, weight_decay=1e-2)
    for _ in range(300):
        optimiser.zero_grad()
        cross_entropy(model.forward_head(maps), train[1]).backward()
        optimiser.step()
    held_out = images[7:], labels[7:]
    posterior = sublace.laplace(model, train, "categorical", structure="kfac", validation=held_out)
    return posterior.to_module(held_out[0]), images[:7]


def serve(module, inputs, path):
    """Export a module, and return ONNX Runtime's largest gap from it on one and seven examples."""
    module.to_onnx(path, inputs)
    session, gaps = onnxruntime.InferenceSession(path), []
    names = [output.name for output in session.get_outputs()]
    named = inputs if isinstance(inputs, dict) else {"inputs": inputs}
    for count in 1, 7:
        some = {name: tensor[:count] for name, tensor in named.items()}
        served = session.run(names, {name: tensor.numpy() for name, tensor in some.items()})
        own = module(some if isinstance(inputs, dict) else some["inputs"])
        for name, values in zip(names, served, strict=True):
            gaps.append((float(np.abs(values - own[name].float().numpy()).max()), name))
    return max(gaps)


if __name__ == "__main__":
    torch.manual_seed(0)
    for build in distilbert, resnet:
        module, inputs = build(Path(os.environ["SUBLACE_DATA"]))
        gap, name = serve(module, inputs, f"{build.__name__}.onnx")
        print(f"{build.__name__}: fidelity {module.fidelity}, ONNX off by {gap:.1e} in {name}")
