"""Files of every format version open, in any process, and predict what they did.

A fixture is never rewritten. To add one for a new version or structure, name it in FIXTURES and
run `python -m posteriors.test_formats` in `tests/`.
"""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import sublace
from sublace.base.files import FORMAT

FOLDER = Path(__file__).parents[1] / "fixtures"
FIXTURES = {
    "format-1-full": {"structure": "full", "subset": torch.arange(0, 27, 2)},
    "format-1-diag": {"structure": "diag", "likelihood": "gaussian"},
    "format-1-kfac": {"structure": "kfac"},
    "format-1-ekfac": {"structure": "ekfac", "likelihood": "gaussian"},
    "format-1-inf": {"structure": "inf", "rank": 6},
    "format-1-low_rank": {"structure": "low_rank", "rank": 4},
    "format-1-implicit": {"structure": "implicit", "rank": 8},
    "format-1-remainder": {"size": 5, "validation": 7},
    "format-1-eigenbasis": {"size": 5, "remainder": False, "likelihood": "gaussian"},
    "format-1-subspace": {"size": 3, "rule": "optimal"},
    "format-1-gaussian": {"method": "swag", "likelihood": "gaussian", "epochs": 4, "rank": 3},
    "format-1-draws": {"method": "snapshots", "cycles": 3, "epochs": 1, "batch_size": 6},
    "format-1-dropout": {"method": "dropout", "likelihood": "gaussian"},
    "format-1-ensemble": {"method": "ensemble"},
    "format-2-remainder": {"size": 5, "validation": 7},
    "format-2-ensemble": {"method": "ensemble"},
    "format-2-softened": {"size": 5, "validation": 12},
    "format-2-hedged": {"size": 5, "validation": 12, "likelihood": "gaussian"},
    "format-2-novelty": {"structure": "diag"},
    "format-2-row_space": {"method": "few data", "likelihood": "gaussian"},
    "format-2-kernel": {"structure": "kernel", "likelihood": "gaussian"},
    "format-2-sparse_kernel": {"method": "laplace", "structure": "kernel", "size": 4},
    "format-2-kfac_reduce": {"structure": "kfac_reduce"},
    "format-2-drifted": {"method": "drift", "likelihood": "gaussian"},
    "format-2-rank_one": {"method": "variational", "family": "rank_one", "steps": 5},
    "format-2-masksembles": {"method": "masksembles", "epochs": 2, "masks": 2},
}
ENDINGS = {"snapshots": lambda: nn.BatchNorm1d(3), "dropout": nn.Dropout}


def wave(*shape):
    """Values that are exact in binary, and so the same on every platform."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 7 % 17 - 8) / 8).double().reshape(shape)


def network(method=None):
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    model.load_state_dict({name: wave(*value.shape) for name, value in model.state_dict().items()})
    return model.append(ENDINGS[method]().double()) if method in ENDINGS else model


def fit(likelihood="categorical", method=None, **options):
    targets = torch.arange(12) % 3 if likelihood == "categorical" else wave(12, 3)
    if count := options.get("validation"):
        options["validation"] = wave(count, 2) / 2, targets[:count]
    model, data = network(method), (wave(12, 2), targets)
    if method == "dropout":
        return sublace.dropout(model, likelihood, validation=data)
    if method == "ensemble":
        return sublace.ensemble([model, fit(likelihood)], likelihood)
    if method == "drift":
        return fit(likelihood).update((data[0][:4], -targets[:4]), drift=0.5)
    if method == "few data":
        with patch("sublace.methods.subnetwork._USUAL_SIZE", 20):
            return sublace.subnetwork(model, (data[0][:4], targets[:4]), likelihood)
    method = method or ("subnetwork" if "size" in options else "laplace")
    return getattr(sublace, method)(model, data, likelihood, **options)


def answers(posterior):
    prediction = posterior.predict(2 * wave(2, 2), link="centred_probit")
    fields = [prediction.output_var, prediction.total]
    if any(step.adaptive for step in posterior._backend.steps):
        calibrated = posterior.predict(2 * wave(2, 2))
        fields += [calibrated.total, calibrated.novelty]
    return torch.cat([field.flatten() for field in fields]).tolist()


@pytest.mark.parametrize("name", FIXTURES)
def test_a_saved_file_predicts_what_it_did(name):
    posterior = sublace.load(FOLDER / f"{name}.safetensors", network(FIXTURES[name].get("method")))
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    assert answers(posterior) == pytest.approx(expected, rel=1e-9)


def test_the_current_version_has_a_fixture():
    assert any(name.startswith(f"format-{FORMAT}-") for name in FIXTURES)


def test_a_new_process_predicts_bit_for_bit(tmp_path):
    posterior = fit()
    posterior.save(tmp_path / "posterior.safetensors")
    script = (
        "import sys, sublace, torch; from posteriors.test_formats import answers, network; "
        f"torch.set_num_threads({torch.get_num_threads()}); "  # BLAS rounds by its thread count
        "print(answers(sublace.load(sys.argv[1], network())))"
    )
    command = [sys.executable, "-c", script, tmp_path / "posterior.safetensors"]
    printed = subprocess.check_output(command, cwd=FOLDER.parent)
    assert json.loads(printed) == answers(posterior)


def test_an_altered_header_is_refused(tmp_path):
    path = tmp_path / "posterior.safetensors"
    fit(prior_precision=1.25).save(path)
    path.write_bytes(path.read_bytes().replace(b"1.25", b"9.25"))
    with pytest.raises(sublace.SublaceError, match="header fails its checksum"):
        sublace.load(path, network())


if __name__ == "__main__":
    for name, options in FIXTURES.items():
        if not (FOLDER / f"{name}.json").exists():
            posterior = fit(**options)
            posterior.save(FOLDER / f"{name}.safetensors")
            (FOLDER / f"{name}.json").write_text(json.dumps(answers(posterior)) + "\n")
