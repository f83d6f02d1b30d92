"""Puts an adapter of any type that peft registers on a tiny model."""

import copy
from dataclasses import fields
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
from torch import nn

from sweep.case import Case, randomise, trainable
from sweep.configs import WIDTH
from sweep.models import EXAMPLES, batches, tiny

TYPES = [each.value.lower() for each in peft.PeftType]

_GENERAL = {"target_modules": ["q_proj", "v_proj"], "r": 2, "num_virtual_tokens": 3}
_SETTINGS: dict[str, dict[str, Any]] = {
    "adalora": {"r": 8, "init_r": 4, "target_r": 2, "total_step": 10},
    "adaption_prompt": {"target_modules": "self_attn", "adapter_len": 3, "adapter_layers": 2},
    "c3a": {"block_size": 4},
    "fourierft": {"n_frequency": 20, "scaling": 10.0},
    "ia3": {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    "ln_tuning": {"target_modules": ["input_layernorm", "norm"]},
    "multitask_prompt_tuning": {"num_tasks": 2},
    "oft": {"r": 0, "oft_block_size": 4},
    "p_tuning": {"encoder_hidden_size": WIDTH},
    "poly": {"n_tasks": 2},
    "randlora": {"randlora_alpha": 2},
    "road": {"group_size": 4},
    "shadow": {"target_modules": None},
    "trainable_tokens": {"target_modules": ["embed_tokens"], "token_indices": [4, 5, 6, 7]},
    "vblora": {"vector_length": 4, "num_vectors": 8},
    "waveft": {"n_frequency": 20, "scaling": 1.0},
    "xlora": {"hidden_size": WIDTH},
}
_WITH_TASKS = "multitask_prompt_tuning", "poly"


def build(name: str, reloaded: bool) -> Case:
    """Return the adapter as it is in training, or as `PeftModel.from_pretrained` leaves it.

    A name such as "lora+head" puts the adapter on a classifier, whose head is trained with it.
    """
    name, _, head = name.partition("+")
    kind = "sequence" if head else "causal"
    base = tiny(kind, "llama")
    base.config.use_cache = name != "xlora"
    batch, inputs = batches(kind, base)
    if name in _WITH_TASKS:
        batch["task_ids"], inputs["task_ids"] = torch.arange(EXAMPLES) % 2, torch.arange(2)
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(name.upper())]
    settings = {f.name: _GENERAL[f.name] for f in fields(config_class) if f.name in _GENERAL}
    settings |= _SETTINGS.get(name, {}) | {"task_type": "SEQ_CLS" if head else "CAUSAL_LM"}
    with TemporaryDirectory() as folder:
        if name == "xlora":  # which mixes LoRA adapters that were trained before
            settings["adapters"] = {key: f"{folder}/expert{key}" for key in "01"}
            for path in settings["adapters"].values():
                _adapted(base, peft.LoraConfig(r=2)).save_pretrained(path)
        model = _adapted(base, config_class(**settings))
        weights = trainable(model)
        if reloaded:
            model.save_pretrained(folder, save_embedding_layers=False)
            model = peft.PeftModel.from_pretrained(base, folder)
    # Of a prompt that a network encoded, only the prompt is saved.
    weights = [name for name, _ in model.named_parameters() if name in weights]
    return Case(model, batch, inputs, weights)


def _adapted(base: nn.Module, config: peft.PeftConfig) -> peft.PeftModel:
    model = peft.get_peft_model(copy.deepcopy(base), config)
    randomise(model)
    return model
