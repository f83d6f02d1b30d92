"""Each selection rule against a brute-force computation of its own definition."""

import itertools

import dense
import oracle
import pytest
import torch
import zoo
from evaluation.test_diagnostics import squared_distance
from structures.test_structures import kfac_by_hand
from subsets.test_subspaces import choose, covariance_along, directions
from torch import nn
from zoo.table import features

import sublace
from sublace import SublaceError
from sublace.selection import RULES
from sublace.selection.learned import relaxed_distance

SIZE = 6


def select(case, data=None, **options):
    return choose(sublace.select, case, data, **{"size": SIZE} | options)


def largest(scores, size=SIZE):
    return scores.topk(size).indices.sort().values.tolist()


def kfac_precision(case):
    return oracle.precision(kfac_by_hand(case), zoo.PRIOR)


def projector(subset, case):
    basis = directions(subset, case)
    return basis @ basis.T


def kept(case, basis, precision):
    return dense.variance(case.test, covariance_along(basis, precision)).sum()


def without_room_for_a_full_posterior(monkeypatch):
    monkeypatch.setattr("sublace.selection.request.full_fits", lambda *_: False)


SCORES = {
    "variance": lambda case: 1 / case.precision().diagonal(),
    "kfac_variance": lambda case: kfac_precision(case).inverse().diagonal(),
    "obd": lambda case: case.train.weights**2 * case.precision().diagonal(),
    "obs": lambda case: case.train.weights**2 / case.precision().inverse().diagonal(),
    "gradient": lambda case: case.test.jacobians.square().sum((0, 1)),
}


@pytest.mark.parametrize("rule", SCORES)
@pytest.mark.parametrize("name", ["multilabel", "conv2d"])
def test_a_scoring_rule_takes_the_largest_scores(name, rule):
    case = zoo.build(name)
    scores = SCORES[rule](case)
    for size in (SIZE, 25):  # by their scores, since those of the last layer may be tied
        found = scores[select(case, rule=rule, size=size).indices]
        oracle.assert_exact(found.topk(size).values, scores.topk(size).values)


def test_obs_falls_back_on_the_kfac_inverse(monkeypatch):
    without_room_for_a_full_posterior(monkeypatch)
    case = zoo.build("conv2d")
    expected = largest(case.train.weights**2 / kfac_precision(case).inverse().diagonal(), 25)
    assert expected != largest(SCORES["obs"](case), 25)
    assert select(case, rule="obs", size=25).indices.tolist() == expected


@pytest.mark.parametrize("rule", ["kfe", "eigendamage"])
def test_an_eigenbasis_rule_takes_eigenvectors_of_kfac(rule):
    case = zoo.build("multilabel")  # whose eigenvalues are distinct, so the vectors are unique
    values, vectors = torch.linalg.eigh(kfac_precision(case))
    scores = 1 / values if rule == "kfe" else (case.train.weights @ vectors) ** 2 * values
    best = vectors[:, largest(scores)]
    oracle.assert_exact(projector(select(case, rule=rule), case), best @ best.T)


def naive_elimination(case, frame, left):
    precision, left = case.precision(), set(left)
    while len(left) > SIZE:
        left.remove(max(left, key=lambda j: kept(case, frame[:, list(left - {j})], precision)))
    return frame[:, list(left)]


def _squashed():
    """The last Tanh keeps the outputs' rows of the last layer from being tied."""
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3), nn.Tanh()), features(4)


@pytest.mark.parametrize("shortlisted", [False, True])
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_predictive_drops_what_keeps_least_variance(likelihood, shortlisted, monkeypatch):
    monkeypatch.setattr("sublace.selection.predictive._STEPS_PER_UPDATE", 5)
    if shortlisted:
        monkeypatch.setattr("sublace.selection.predictive._CONTENDERS", 0)
    case = zoo.make_case(_squashed, likelihood)
    posterior = choose(sublace.subnetwork, case, size=SIZE)
    frame, among = directions(posterior.subset, case), range(case.size)
    if shortlisted:
        squares = (case.test.jacobians @ frame).square().sum((0, 1))
        alone = squares / (frame.T @ kfac_precision(case) @ frame).diagonal()
        in_turn = torch.stack([squares, alone]).argsort(descending=True).T.flatten()
        among = list(dict.fromkeys(in_turn.tolist()))[: 2 * SIZE]
    best = naive_elimination(case, frame, among)
    for subset in (posterior.core, select(case)):
        oracle.assert_exact(projector(subset, case), best @ best.T)


@pytest.mark.parametrize("path", ["exact", "kfac", "little memory"])
@pytest.mark.parametrize("rows", ["few", "many"])
def test_optimal_keeps_the_leading_eigenvalues(rows, path, monkeypatch):
    case = zoo.build("classifier")
    reference = case.test_inputs if rows == "few" else torch.randn(20, 4, dtype=torch.float64)
    if path == "kfac":
        without_room_for_a_full_posterior(monkeypatch)
    precision = kfac_precision(case) if path == "kfac" else case.precision()
    memory = 2000 if path == "little memory" else None
    subset = select(case, rule="optimal", size=3, reference=reference, memory=memory)
    linear = oracle.linearise(case.model, reference)
    best = torch.linalg.eigvalsh(oracle.joint_covariance(linear, precision))[-3:].sum()
    found = dense.variance(linear, covariance_along(directions(subset, case), precision)).sum()
    oracle.assert_exact(found, best, 1e-2 if memory else 1e-8)


@pytest.mark.parametrize("memory", [None, 2000])
def test_optimal_stops_once_it_keeps_everything(memory):
    case = zoo.build("regressor")
    posterior = choose(sublace.subnetwork, case, size=20, rule="optimal", memory=memory)
    assert len(posterior.subset) == case.test.outputs.numel()
    dense.assert_predicts(posterior, case, case.precision().inverse())


def test_the_relaxed_distance_is_the_true_one_at_binary_gates():
    case = zoo.build("classifier")
    precision = case.precision()
    for seed in range(3):
        chosen, covariance = zoo.scattered(case.size, seed), precision.inverse()
        gates = torch.zeros_like(precision[0]).index_fill(0, chosen, 1)
        expected = squared_distance(gates.diag()[:, chosen], precision)
        found = relaxed_distance(gates, precision, covariance) + covariance.trace()
        oracle.assert_exact(found, expected, 1e-6)


def _correlated():
    inputs = features(2) @ torch.randn(2, 5).double() + 0.3 * features(5)
    return nn.Sequential(nn.Linear(5, 2)), inputs


@pytest.mark.parametrize("seed", range(3))
def test_learned_is_in_the_best_tenth_of_an_exhaustive_search(seed):
    case = zoo.make_case(_correlated, "bernoulli", seed)
    precision, axes = kfac_precision(case), torch.eye(case.size, dtype=torch.float64)
    distances = {
        chosen: squared_distance(axes[:, chosen], precision)
        for chosen in itertools.combinations(range(case.size), 3)
    }
    found = distances[tuple(select(case, rule="learned", size=3).indices.tolist())]
    assert sum(distance < found for distance in distances.values()) < len(distances) / 10


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_ignores_the_batches_and_changes_nothing(rule, unchanged, monkeypatch):
    monkeypatch.setattr("sublace.selection.learned._STEPS", 20)
    case, state = zoo.build("multilabel"), torch.get_rng_state()
    with unchanged(case.model):
        first = select(case, rule=rule)
        reference = zoo.batches(case.test_inputs, case.targets[:4], 3)
        with torch.inference_mode():
            second = select(case, (case.inputs, case.targets), rule=rule, reference=reference)
    assert len(first) == SIZE and rule in first.origin
    assert torch.equal(torch.get_rng_state(), state)
    oracle.assert_exact(projector(second, case), projector(first, case))


@pytest.mark.parametrize("examples", [9, 300])
def test_the_default_reference_depends_on_the_seed_and_not_on_the_batches(examples, monkeypatch):
    monkeypatch.setattr("sublace.problem._SIDE_ROWS", (64, 64))  # so 300 are only sampled
    case = zoo.build("classifier")
    inputs, targets = torch.randn(examples, 4, dtype=torch.float64), torch.randint(3, (examples,))

    def squared_gradients(batch, seed):
        seen = []

        def rule(request):
            seen.append(request.squared_gradients)
            return seen[0]

        select(case, zoo.batches(inputs, targets, batch), rule=rule, reference=None, seed=seed)
        return seen[0]

    first = squared_gradients(examples, seed=0)
    oracle.assert_exact(squared_gradients(7, seed=0), first)
    assert not torch.allclose(squared_gradients(examples, seed=1), first)


class Counted:
    """A loader that counts the passes that reach its end."""

    def __init__(self, batches):
        self.batches, self.passes = batches, 0

    def __iter__(self):
        yield from self.batches
        self.passes += 1


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("name", ["classifier", "scalar_regressor"])
def test_the_default_rule_reads_the_data_twice(name, given):
    case = zoo.build(name)
    data = Counted(case.data)
    choose(sublace.subnetwork, case, data, size=SIZE, **{} if given else {"reference": None})
    assert data.passes == 2


def test_a_rule_of_one_s_own_sees_the_request():
    case = zoo.build("classifier")

    def smallest(request):
        assert (request.size, request.model) == (SIZE, case.model)
        oracle.assert_exact(request.precisions, case.precision().diagonal())
        oracle.assert_exact(request.kfac_variances, SCORES["kfac_variance"](case))
        oracle.assert_exact(request.squared_gradients, SCORES["gradient"](case) / 4)
        assert not (request.weights.requires_grad or request.precisions.requires_grad)
        return request.weights.abs_().neg_()

    subset = select(case, rule=smallest)
    assert subset.indices.tolist() == largest(-case.train.weights.abs())
    assert "smallest" in subset.origin
    by_index = select(case, size=3, rule=lambda _: torch.tensor([40, 2, 21]))
    assert by_index.indices.tolist() == [2, 21, 40]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "NoneType"),
        (torch.ones(42), "43 weights"),
        (torch.ones(43, 1), "43 weights"),
        (torch.full((43,), torch.nan), "NaN"),
        (torch.ones(43, dtype=torch.bool), "torch.bool"),
        (torch.arange(2), "3 integer indices"),
        (torch.tensor([1, 1, 2]), "duplicate"),
        (torch.tensor([1, 2, 43]), "out of range"),
    ],
)
def test_a_bad_answer_from_a_rule_is_refused(answer, message):
    with pytest.raises(SublaceError, match=message):
        select(zoo.build("classifier"), size=3, rule=lambda _: answer)
