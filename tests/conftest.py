"""Fixtures that the whole suite shares."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

STRUCTURES = ("full", "diag")

# The models are tiny, so more threads only add overhead.
torch.set_num_threads(1)
# By default the collector sweeps the libraries' millions of objects again and again.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(params=STRUCTURES)
def structure(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def pool():
    """Five threads that round as this one does. A new thread does not inherit BLAS's count."""
    with ThreadPoolExecutor(5, initializer=torch.set_num_threads, initargs=[1]) as threads:
        yield threads


@pytest.fixture
def data_file():
    """Find a file of the public data sets, or skip the test where they are absent."""
    folder = Path(__file__).resolve().parents[1] / os.environ.get("SUBLACE_DATA", "../shared/data")

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{name} is not in {folder}; point SUBLACE_DATA at the data sets")
        return folder / name

    return find


def _bits(tensor):
    if tensor is None:
        return None
    values = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
    bits = values.view(torch.uint8).cpu().numpy().tobytes()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), bits


def _snapshot(model):
    state = {}
    for name, module in model.named_modules(remove_duplicate=False):
        state[name, "module"] = id(module), type(module), "forward" in vars(module)
        state[name, "mode"] = module.training
        state[name, "hooks"] = {
            kind: list(hooks) for kind, hooks in vars(module).items() if kind.endswith("_hooks")
        }
    for name, parameter in model.named_parameters(remove_duplicate=False):
        state[name, "parameter"] = id(parameter), parameter.data_ptr(), parameter.requires_grad
        state[name, "values"] = _bits(parameter)
        state[name, "gradient"] = _bits(parameter.grad)
        state[name, "hooks"] = list(parameter._backward_hooks or ())
    for name, buffer in model.named_buffers(remove_duplicate=False):
        state[name, "values"] = _bits(buffer)
    return state


@pytest.fixture
def unchanged():
    """A context that fails unless it leaves a model bit for bit as it found it."""

    @contextmanager
    def watch(model):
        before = _snapshot(model)
        yield
        after = _snapshot(model)
        changed = sorted(key for key in before | after if before.get(key) != after.get(key))
        assert not changed, f"the model was changed: {changed}"

    return watch
