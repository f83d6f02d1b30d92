"""Wrappers change nothing, and what cannot be unwrapped is refused by name."""

import copy
from contextlib import suppress

import pytest
import torch
from calibration.problems import blobs, classifier
from torch import distributed, multiprocessing, nn

import sublace
from sublace import SublaceError

DATA = blobs(40, 0)
WRAPPERS = {"bare": lambda model: model, "compiled": torch.compile, "parallel": nn.DataParallel}


@pytest.mark.parametrize("at_load", WRAPPERS)
@pytest.mark.parametrize("at_fit", WRAPPERS)
def test_a_file_opens_under_any_wrapper(at_fit, at_load, tmp_path):
    options = {"subset": ["2", "4.weight"], "structure": "kfac", "validation": blobs(40, 1)}
    posterior = sublace.laplace(WRAPPERS[at_fit](classifier()), DATA, "categorical", **options)
    posterior.save(tmp_path / "file")
    model = WRAPPERS[at_load](classifier())
    loaded = sublace.load(tmp_path / "file", model)
    found, expected = (each.predict(DATA[0]) for each in (loaded, posterior))
    assert torch.equal(found.probs, expected.probs)
    assert torch.equal(found.output_var, expected.output_var)
    assert set(loaded.subset.names) < set(model.state_dict())


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def fit_distributed(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(normalised())
    options = {"likelihood": "categorical", "prior_precision": 1.0}
    shard = [] if rank else DATA
    shared = sublace.laplace(model, shard, process_group=distributed.group.WORLD, **options)
    if rank == 0:  # while the other rank does nothing
        expected = sublace.laplace(normalised(), DATA, **options).precision()
        assert torch.allclose(shared.precision(), expected)
        assert torch.allclose(sublace.laplace(model, DATA, **options).precision(), expected)
        assert (
            sublace.swag(model, DATA, epochs=2, **options).predict(DATA[0]).probs.isfinite().all()
        )
    distributed.barrier()
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    with pytest.raises(SublaceError, match="FSDP"):
        sublace.laplace(fully_shard(normalised(), mesh=mesh), DATA, **options)
    distributed.destroy_process_group()


def test_a_distributed_model_waits_for_no_other_rank(tmp_path):
    ranks = multiprocessing.spawn(fit_distributed, (tmp_path,), nprocs=2, join=False)
    try:
        assert any(ranks.join(timeout=120) for _ in range(2))
    finally:
        for process in ranks.processes:
            process.kill()


def test_offloaded_weights_are_refused():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(copy.deepcopy(classifier()), torch.device("cpu"))
    with pytest.raises(SublaceError, match="offloaded"):
        sublace.laplace(model, DATA, "categorical")


def test_a_frozen_head_is_still_the_last_layer():
    model = copy.deepcopy(classifier())
    model[4].requires_grad_(False)
    frozen, plain = (
        sublace.laplace(each, DATA, "categorical", subset="last_layer")
        for each in (model, classifier())
    )
    assert list(frozen.subset.names) == ["4.weight", "4.bias"]
    assert torch.equal(frozen.predict(DATA[0]).output_var, plain.predict(DATA[0]).output_var)


def test_an_adapter_that_peft_reloads_is_the_subset_and_opens_its_file(tmp_path):
    import peft
    from transformers import BertConfig, BertForSequenceClassification, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=9, intermediate_size=8, **sizes)).save_pretrained(tmp_path)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(BertForSequenceClassification.from_pretrained(tmp_path), config)
    batch = {"input_ids": torch.randint(1, 9, (6, 4)), "labels": torch.arange(6) % 2}
    trained = sublace.laplace(model, batch, "categorical")
    trained.save(tmp_path / "posterior")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    base = BertForSequenceClassification.from_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    expected = trained.predict(batch).output_var
    for posterior in (
        sublace.laplace(reloaded, batch, "categorical"),
        sublace.load(tmp_path / "posterior", reloaded),
    ):
        assert posterior.subset.names == trained.subset.names
        assert torch.allclose(posterior.predict(batch).output_var, expected)


def test_an_adapter_on_a_quantised_model_is_exact_or_refused(unchanged):
    import peft

    bitsandbytes = pytest.importorskip("bitsandbytes")
    layers = [bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32) for _ in range(2)]
    quantised = nn.Sequential(layers[0], nn.Tanh(), layers[1]).to("cpu")
    plain = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    for layer, twin in zip(layers, plain[::2], strict=True):
        weight = bitsandbytes.functional.dequantize_4bit(layer.weight, layer.weight.quant_state)
        twin.load_state_dict({"weight": weight, "bias": layer.bias})
        layer.support_avx512bf16_for_cpu = True  # as on a CPU with bfloat16 instructions
    inputs, variances = torch.randn(8, 64), []
    for model in quantised, plain:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=1, target_modules=["0"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).eval()
        with unchanged(model):
            posterior = sublace.laplace(model, (inputs, inputs), "gaussian", prior_precision=1.0)
            variances.append(posterior.predict(inputs).output_var)
    assert variances[1].min() > 0 and torch.allclose(*variances, rtol=1e-3)

    with suppress(Exception):  # The run repacks a weight, and may then lack the kernel.
        quantised(inputs)
    with pytest.raises(SublaceError, match="repacked"):
        sublace.laplace(quantised, (inputs, inputs), "gaussian")
