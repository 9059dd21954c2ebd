"""The head's algebra against refitting, and its figures against new samples. Arrays only."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import Classes
from keras_convnets.data.bursts import find_shots
from keras_convnets.data.groups import join_groups
from keras_convnets.data.splits import stratified_group_folds
from keras_convnets.evaluation.metrics import Proportion, sign_test
from keras_convnets.evaluation.promises import promise_caveats
from keras_convnets.heads import ridge
from keras_convnets.heads.novelty import fit_novelty_detector
from keras_convnets.heads.ridge_head import HeadOptions, fit_ridge_head
from keras_convnets.heads.scaling import FeatureScaler, Segment
from keras_convnets.heads.thresholds import (
    cross_fitted_decisions,
    fit_thresholds,
    with_recall_targets,
)

WIDTH = 300
SEGMENTS = [Segment(WIDTH, 1.0)]
ABC = OutputSpec(Classes.named("abc"))


def sample(rng, centres, per_class):
    labels = np.arange(len(centres)).repeat(per_class)
    return (centres[labels] + rng.normal(size=(len(labels), WIDTH))).astype("f"), labels


def folds_for(labels, rng):
    digests = rng.integers(2**64, size=len(labels), dtype=np.uint64)
    return stratified_group_folds(labels, np.arange(len(labels)), digests, 0, 5)


@pytest.mark.parametrize("solver", [ridge.KernelRidge, ridge.StreamingRidge])
def test_both_solvers_equal_scikit_learn_refitted_for_each_fold(solver):
    rng = np.random.default_rng(0)
    x, y = rng.normal(1, size=(3, 30, 12)).astype("f"), rng.normal(2, size=(30, 2)).astype("f")
    folds = np.arange(30) % 4
    holdouts = [folds < 0, np.arange(30) < 7] if solver is ridge.KernelRidge else [folds < 0]
    ours = solver(x, lambda _: y, folds)
    (by_holdout,) = ours.out_of_fold((0, 2), [0.5], holdouts)
    for scores, holdout in zip(by_holdout, holdouts, strict=True):
        for held in (folds == fold for fold in range(4)):
            kept = ~held & ~holdout
            theirs = Ridge(1.0).fit(np.vstack(x[::2, kept]), np.tile(y[kept], (2, 1)))
            np.testing.assert_allclose(scores[held], theirs.predict(x[0, held]), atol=1e-3)
            weights, intercept = ours.fit((0, 2), 0.5, kept)
            np.testing.assert_allclose(weights, theirs.coef_.T, atol=1e-3)
            np.testing.assert_allclose(intercept, theirs.intercept_, atol=1e-3)


def test_a_folds_estimate_is_what_a_head_that_never_met_the_fold_answers():
    rng = np.random.default_rng(0)
    x, labels = sample(rng, rng.normal(0, 0.2, (3, WIDTH)), 10)
    x, folds = x[None] / np.float32(WIDTH**0.5), folds_for(labels, rng)
    held = folds == 2
    fit = fit_ridge_head(x, labels, folds, HeadOptions(3), holdout=held)
    without = fit_ridge_head(x[:, ~held], labels[~held], folds[~held], HeadOptions(3)).head
    for logits in (fit.estimate[held], fit.without_holdout.logits(x[0, held])):
        np.testing.assert_allclose(
            *(softmax(y, 1) for y in (logits, without.logits(x[0, held]))), atol=2e-3
        )


@pytest.mark.parametrize(("signal", "per_class"), [(0, 3), (0.25, 3), (0.15, 10)])
def test_the_estimate_is_not_above_the_score_on_new_samples(signal, per_class):
    rng, gaps = np.random.default_rng(0), []
    for _ in range(25):
        centres = rng.normal(0, signal, (4, WIDTH))
        (x, labels), (new, truth) = sample(rng, centres, per_class), sample(rng, centres, 100)
        scaler = FeatureScaler.fit(x, SEGMENTS)
        fit = fit_ridge_head(scaler(x)[None], labels, folds_for(labels, rng), HeadOptions(4))
        scores = fit.estimate.argmax(1) == labels, fit.head.logits(scaler(new)).argmax(1) == truth
        gaps.append(scores[0].mean() - scores[1].mean())
    assert -0.15 < np.mean(gaps) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0, 0.2])
def test_the_expected_gain_closes_most_of_the_gap_and_is_nothing_for_random_labels(signal):
    gaps, gains = [], []
    for rng in map(np.random.default_rng, range(150)):
        centres = rng.normal(0, signal, (6, WIDTH))
        (x, labels), (new, truth) = sample(rng, centres, 3), sample(rng, centres, 50)
        fit = fit_ridge_head(x[None] / WIDTH**0.5, labels, folds_for(labels, rng), HeadOptions(6))
        on_new = np.mean(fit.head.logits(new / WIDTH**0.5).argmax(1) == truth)
        gaps.append(on_new - np.mean(fit.estimate.argmax(1) == labels))
        gains.append(fit.gain)
    if signal:
        assert 0.5 * np.mean(gaps) < np.mean(gains) < np.mean(gaps) + 0.02
    else:
        assert abs(np.mean(gains)) < 0.015


def test_duplicates_under_a_tiny_penalty_are_solved():
    x = np.random.default_rng(0).normal(size=(1, 6, 50)).astype("f").repeat(4, 1)
    labels = np.arange(24) // 12
    fit = fit_ridge_head(x, labels, np.arange(24) // 4 % 3, HeadOptions(2, penalty=1e-12))
    assert np.isfinite(fit.estimate).all() and np.isfinite(fit.head.kernel).all()


@pytest.mark.parametrize("solver_limit", [8000, 1])
def test_two_groups_a_class_get_two_folds_from_either_solver(solver_limit, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_KERNEL_ROWS", solver_limit)
    rng = np.random.default_rng(0)
    x, labels = sample(rng, rng.normal(size=(3, WIDTH)), 10)
    digests = rng.integers(2**64, size=30, dtype=np.uint64)
    folds = stratified_group_folds(labels, np.arange(30) // 5, digests, 0, 5)
    fit = fit_ridge_head(x[None] / 17, labels, folds, HeadOptions(3))
    assert fit.scored.all() and (fit.estimate.argmax(1) == labels).all()


def scored(rng, per_class, signal=2.0):
    labels = np.arange(3).repeat(per_class)
    return softmax(signal * np.eye(3)[labels] + rng.normal(size=(len(labels), 3)), 1), labels


@pytest.mark.parametrize(
    ("recall", "normal"), [({"b": 0.9}, None), ({"b": 0.9, "c": 0.9}, None), (0.9, "a")]
)
def test_promises_hold_on_new_samples_by_the_real_rule(recall, normal):
    rng, reached = np.random.default_rng(0), []
    promised, (new, truth) = with_recall_targets(ABC, recall, normal), scored(rng, 3000, 2.5)
    for _ in range(60):
        outputs = fit_thresholds(promised, *scored(rng, 60, 2.5), np.arange(180))
        said = outputs.decisions(new, None).argmax(1)
        if normal:
            reached.append([np.mean(said[truth != 0] != 0)])
        else:
            reached.append([np.mean(said[truth == n] == n) for n, _ in outputs.recalls])
    assert all(0.895 < share < 0.98 for share in np.mean(reached, 0))


def test_a_reported_recall_comes_from_thresholds_that_never_met_the_images():
    rng, promised = np.random.default_rng(0), with_recall_targets(ABC, {"b": 0.999}, None)
    probabilities, labels = scored(rng, 20, 1.0)
    groups, novelty = np.arange(60), np.zeros((60, 1))
    outputs = fit_thresholds(promised, probabilities, labels, groups)
    assert outputs.decisions(probabilities, novelty)[labels == 1, 1].all()
    decisions = cross_fitted_decisions(outputs, probabilities, novelty, labels, groups, groups % 5)
    assert not decisions[labels == 1, 1].all()


def test_promises_that_cannot_hold_or_cannot_be_told_say_so():
    rng = np.random.default_rng(0)

    def caveats(recall, signal, groups):
        probabilities, labels = scored(rng, 60, signal)
        outputs = fit_thresholds(
            with_recall_targets(ABC, recall, None), probabilities, labels, groups
        )
        decided = outputs.decisions(probabilities, None).argmax(1)
        return " ".join(promise_caveats(outputs, decided, labels, groups))

    assert not caveats({"b": 0.9}, 1, np.arange(180))
    assert "cannot all hold" in caveats({"b": 0.95, "c": 0.95}, 1, np.arange(180))
    assert "3 different examples are too few" in caveats({"b": 0.9}, 1, np.arange(180) // 20)


@pytest.mark.parametrize("per_class", [3, 10])
def test_not_sure_is_rare_on_ordinary_samples_even_after_few(per_class):
    rng, shares = np.random.default_rng(0), []
    for _ in range(20):
        centres = rng.normal(0, 0.5, (5, WIDTH))
        (x, labels), (new, _) = sample(rng, centres, per_class), sample(rng, centres, 40)
        scaler, sizes = FeatureScaler.fit(x, SEGMENTS), np.bincount(labels)
        detector, _ = fit_novelty_detector(
            x, labels, np.arange(len(x)), sizes, 0.04, scaling=(scaler, SEGMENTS)
        )
        shares.append(np.mean(detector.distances(scaler(new)) > detector.limits[0]))
        assert (detector.distances(scaler(3 * new)) > detector.limits[0]).all()
    assert np.mean(shares) < 0.06


@pytest.mark.parametrize("shots", [1, 5])
def test_shots_of_one_thing_are_joined_and_classmates_are_not(shots):
    rng, things = np.random.default_rng(0), np.arange(60).repeat(shots)
    labels, known = things % 3, np.empty((0, 2), int)
    x = rng.normal(size=(3, 2000))[labels] + rng.normal(size=(60, 2000))[things]
    x = (x + rng.normal(0, 0.7, x.shape)).astype("f")
    groups = join_groups([known, *find_shots(x, labels, known)], labels)
    assert len(set(zip(groups, things, strict=True))) == len(set(groups)) == 60


def test_images_that_vary_in_few_ways_are_no_bursts():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(100, 12)) @ rng.normal(size=(12, 500))).astype("f")
    assert not len(find_shots(x, np.arange(100) % 10, np.empty((0, 2), int)).bursts)


def test_intervals_and_the_paired_test_count_groups():
    hits, alone = np.arange(20) < 15, np.arange(20)
    repeated = Proportion.of(hits.repeat(6), alone.repeat(6))
    assert repeated._replace(hits=15, images=20) == Proportion.of(hits, alone)
    assert sign_test(np.ones(24), np.arange(24) // 8) == (pytest.approx(0.25), True)


def test_a_normal_class_without_examples_is_still_answered():
    promised = with_recall_targets(ABC, {"b": 0.9}, "a")
    probabilities, labels = (x[20:] for x in scored(np.random.default_rng(0), 20))
    outputs = fit_thresholds(promised, probabilities, labels, np.arange(40))
    assert outputs.decisions(np.float32([[0.999, 0, 0.001]]), None).argmax() == 0
