"""A fit from a Hugging Face `Trainer` equals the plain call on the same examples."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import sublace
from sublace import SublaceError

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from sublace.integrations.transformers import from_trainer  # noqa: E402

OPTIONS = {"subset": ["classifier.*", "*.q_lin.weight"], "prior_precision": 1.0}
FEW = {"cycles": 2, "epochs": 1}


def rows(count):
    return [
        {"input_ids": torch.randint(1, 9, (2 + n % 4,)).tolist(), "label": n % 3, "text": "unused"}
        for n in range(count)
    ]


def collate(examples):
    assert all(set(each) <= {"input_ids", "label"} for each in examples)
    ids = pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    labels = torch.tensor([each["label"] for each in examples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def batch(examples):
    return collate([{key: each[key] for key in ("input_ids", "label")} for each in examples])


def make_trainer(folder, train, held_out=None, **settings):
    sizes = {"vocab_size": 9, "max_position_embeddings": 8, "dim": 4, "hidden_dim": 6}
    config = transformers.DistilBertConfig(
        **sizes, n_layers=1, n_heads=2, num_labels=3, initializer_range=0.5
    )
    model = transformers.DistilBertForSequenceClassification(config)
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, max_steps=2, save_strategy="no", disable_tqdm=True, **settings
    )
    return transformers.Trainer(model, arguments, collate, train, held_out)


def stream(examples):
    return datasets.Dataset.from_list(examples).to_iterable_dataset()


@pytest.mark.parametrize("form", [datasets.Dataset.from_list, list, stream])
def test_each_example_counts_once_without_its_unused_columns(form, tmp_path, unchanged):
    examples = rows(19)
    trainer = make_trainer(tmp_path, form(examples), dataloader_drop_last=True)
    trainer.train()
    state = torch.get_rng_state()
    with unchanged(trainer.model):
        posterior = from_trainer(trainer, "categorical", **OPTIONS)
    assert torch.equal(state, torch.get_rng_state())
    plain = sublace.laplace(trainer.model, batch(examples), "categorical", **OPTIONS)
    torch.testing.assert_close(posterior.precision(), plain.precision(), rtol=1e-4, atol=1e-6)


def test_all_the_evaluation_data_calibrate_it(tmp_path):
    examples, make = rows(32), datasets.Dataset.from_list
    held_out = {"first": make(examples[16:24]), "second": make(examples[24:])}
    trainer = make_trainer(tmp_path, make(examples[:16]), held_out)
    posterior = from_trainer(trainer, "categorical", **OPTIONS)
    batches = [batch(examples[start : start + 8]) for start in range(0, 32, 8)]
    plain = sublace.laplace(
        trainer.model, batches[:2], "categorical", validation=batches[2:], **OPTIONS
    )
    assert torch.equal(posterior.predict(batches[0]).probs, plain.predict(batches[0]).probs)
    alone = from_trainer(trainer, "categorical", validation=None, **OPTIONS)
    assert "guarantees" not in alone._backend.describe_steps()
    sampled = from_trainer(trainer, "categorical", method=sublace.snapshots, **FEW, **OPTIONS)
    assert "guarantees" in sampled._backend.describe_steps()


def test_mistakes_are_refused(tmp_path):
    trainer = make_trainer(tmp_path, None)
    mistakes = [
        ("no train_dataset", trainer, {}),
        ("Pass a transformers.Trainer", trainer.model, {}),
        ("unexpected keyword argument 'rule'", trainer, {"rule": "variance"}),
        ("second argument is not data", trainer, {"method": sublace.dropout}),
    ]
    for message, subject, options in mistakes:
        with pytest.raises(SublaceError, match=message):
            from_trainer(subject, "categorical", **options)
