"""The switches for a GPU's kernels, which exist without one."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch
from torch.backends import cuda, cudnn
from sublace.base.kernels import exact_kernels

def state():
    operations = cuda.matmul, cudnn.conv, cudnn.rnn
    return [each.fp32_precision for each in operations], cudnn.deterministic, cudnn.benchmark

def inherited():
    found, own = [], torch.backends.fp32_precision
    for torch.backends.fp32_precision in "ieee", "tf32", own:
        found.append(state())
    return found

{choice}
before = inherited(), {older}
with exact_kernels(torch.device("cuda", 0)):
    with exact_kernels(torch.device("cuda", 0)):
        pass
    assert state() == (["ieee"] * 3, True, False)
assert (inherited(), {older}) == before
"""
OLDER = "(cudnn.allow_tf32, cuda.matmul.allow_tf32, torch.get_float32_matmul_precision())"


@pytest.mark.parametrize(
    ("choice", "older"),
    [
        ("", OLDER),
        ("torch.backends.fp32_precision = 'tf32'", "None"),
        ("torch.set_float32_matmul_precision('medium'); cudnn.benchmark = True", OLDER),
        ("cuda.matmul.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'", "None"),
    ],
)
def test_they_are_exact_inside_and_as_they_were_afterwards(choice, older):
    # In a process of its own, since some of torch's settings cannot be unset.
    subprocess.run([sys.executable, "-c", SCRIPT.format(choice=choice, older=older)], check=True)
