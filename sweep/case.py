"""What is checked: a tiny model with a batch to fit on and inputs to predict."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Case:
    """A model in eval mode, whose own loss on `batch` is finite."""

    model: nn.Module
    batch: dict[str, Tensor]
    inputs: dict[str, Tensor]
    """Other examples than those of `batch`, without labels."""
    weights: list[str]
    """The names of the parameters that a posterior should be over, in the model's order."""

    def __post_init__(self) -> None:
        with torch.no_grad():
            loss = self.model.eval()(**self.batch).loss
            self.model(**self.inputs)
        if loss is None or not loss.isfinite().all():
            raise ValueError(f"Its own loss is {loss}.")


def trainable(model: nn.Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Move the trainable weights so that none is zero and the logits are far from uniform."""
    for weight in model.parameters():
        if weight.requires_grad and weight.numel():
            if weight.squeeze().dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            else:
                weight.nan_to_num_(0, 0, 0).add_(0.1 * torch.randn_like(weight))
