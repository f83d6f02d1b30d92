"""Tuning the prior by a loss of the user's own."""

import math

import oracle
import pytest
import torch
import zoo

import sublace
from sublace import SublaceError


def test_it_finds_the_prior_that_a_dense_search_does(tmp_path):
    case = zoo.build("regressor")
    shape = torch.randn(case.size, dtype=torch.float64).exp()
    wanted = oracle.output_variance(case.test, case.precision(prior=37 * shape))
    posterior = case.fit(prior_precision=shape)
    tuned = posterior.tune_prior(
        lambda each: (each.predict(case.test_inputs).output_var / wanted).log().square().mean()
    )
    tuned.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", case.model)
    oracle.assert_exact(loaded.prior_precision, 37 * shape, 0.01)
    assert "user's loss" in loaded.summary() and posterior.prior_precision.equal(shape)


def test_the_evidence_as_a_loss_gives_the_evidences_prior():
    posterior = zoo.build("classifier").fit(structure="kfac")
    tuned = posterior.tune_prior(lambda each: -each.log_evidence())
    assert tuned.prior_precision == pytest.approx(
        posterior.with_prior("evidence").prior_precision, rel=0.01
    )


def test_steps_ties_edges_and_failures():
    posterior = zoo.build("classifier").fit(prior_precision=1.0)
    stepped = posterior.tune_prior(lambda each: math.nan if each.prior_precision < 50 else 0)
    assert 50 <= stepped.prior_precision <= 100
    with pytest.warns(UserWarning, match="the same under every prior"):
        assert posterior.tune_prior(lambda each: 1).prior_precision == 1
    with pytest.warns(UserWarning, match="edge"):
        assert posterior.tune_prior(lambda each: each.prior_precision).prior_precision == 1e-4
    with pytest.raises(SublaceError, match="under every prior"):
        posterior.tune_prior(lambda each: math.inf)
    with pytest.raises(SublaceError, match=r"shape \(2,\)"):
        posterior.tune_prior(lambda each: torch.ones(2))
