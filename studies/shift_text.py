"""The calibration of DistilBERT, from film reviews to reviews of products and restaurants."""

import csv

import torch
from torch.nn.functional import nll_loss

import sublace
from studies import data, images, shift

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SETS = {"SST-2": "test", "Amazon": "shift-amazon", "Yelp": "shift-yelp"}
SENTENCES = 1000


def measure() -> dict[str, dict]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def load(name: str) -> list[dict[str, torch.Tensor]]:
        """Batches of sentences of about one length."""
        with data.find(f"sst2/{name}.tsv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        rows = rows[:: max(1, len(rows) // SENTENCES)][:SENTENCES]
        rows.sort(key=lambda row: len(row["sentence"]))
        return [
            {**tokenizer([row["sentence"] for row in some], padding=True, return_tensors="pt")}
            | {"labels": torch.tensor([int(row["label"]) for row in some])}
            for some in (rows[start : start + 64] for start in range(0, len(rows), 64))
        ]

    def labels_of(batches: list[dict[str, torch.Tensor]]) -> torch.Tensor:
        return torch.cat([batch["labels"] for batch in batches])

    validation = load("dev")
    posterior = sublace.calibrate(model, validation, "categorical", data=load("train"))
    logits = posterior.predict(validation, method="map").output_mean.double()
    scale = shift.best_scale(logits, labels_of(validation))
    batches = [load(name) for name in SETS.values()]
    sets, predictions = (
        [(None, labels_of(b)) for b in batches],
        list(map(posterior.predict, batches)),
    )
    found = shift.temperatures([each.output_mean.double() for each in predictions], scale, sets)
    log_probs = [each.probs.double().log() for each in predictions]
    found[shift.OURS] = shift.score(log_probs, sets)
    novelty = [images.auroc(predictions[0].novelty, each.novelty) for each in predictions]
    covered = [
        -float(nll_loss(each.sets(0.9).double(), labels))
        for each, (_, labels) in zip(predictions, sets, strict=True)
    ]
    return {"methods": found, "novelty": novelty, "coverage": covered}
