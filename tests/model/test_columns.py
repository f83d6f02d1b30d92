"""A Hugging Face dataset gives the posterior that its tensors give."""

import datasets
import pytest
import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import sublace

GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.randint(2, (12,), generator=GENERATOR)
TOKENS = torch.randint(1, 11, (12, 6), generator=GENERATOR)
MASK = (torch.arange(6) < torch.randint(3, 7, (12, 1), generator=GENERATOR)).long()
OPTIONS = {"subset": "last_layer", "prior_precision": 1.0}


def text():
    tokens = [row[kept == 1].tolist() for row, kept in zip(TOKENS, MASK, strict=True)]
    columns = {"input_ids": tokens, "label": LABELS.tolist(), "idx": range(12), "text": ["a"] * 12}
    return datasets.Dataset.from_dict(columns)


@pytest.mark.parametrize("streamed", [False, True])
def test_unpadded_text_with_other_columns(streamed):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = BertConfig(vocab_size=11, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = BertForSequenceClassification(config).double()
    padded = {"input_ids": TOKENS, "attention_mask": MASK, "labels": LABELS}
    data = text().to_iterable_dataset() if streamed else text()
    found, expected = (sublace.laplace(model, d, "categorical", **OPTIONS) for d in (data, padded))
    torch.testing.assert_close(found.precision(), expected.precision())
    torch.testing.assert_close(found.predict(data).probs, expected.predict(padded).probs)


def test_the_only_column_is_the_input_also_after_a_transform():
    model, x = nn.Linear(6, 2), TOKENS.float()
    table = datasets.Dataset.from_dict({"x": (x - 1).tolist(), "labels": LABELS.tolist()})
    table = table.with_transform(lambda rows: rows | {"x": torch.tensor(rows["x"]) + 1})
    found, expected = (
        sublace.laplace(model, data, "categorical", **OPTIONS) for data in (table, (x, LABELS))
    )
    torch.testing.assert_close(found.predict(table).probs, expected.predict(x).probs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: datasets.DatasetDict(train=text()), r"splits \['train'\]"),
        (lambda: text().remove_columns("label"), 'named "labels" or "label"'),
        (text, "takes none of the dataset's columns"),
    ],
)
def test_an_unclear_dataset_is_refused(make, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.laplace(nn.Linear(6, 2), make(), "categorical")
