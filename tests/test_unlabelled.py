"""Learning from a pool of unlabelled images, and choosing which of them to ask about."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.preprocessing import normalize

import keras_convnets as kc
from keras_convnets.data.images.survey import as_numbers, content_digest
from keras_convnets.data.splits import Split
from keras_convnets.heads import ridge
from keras_convnets.heads.asking import next_to_label
from keras_convnets.heads.pseudo_labels import PseudoLabeller, find_foreign
from keras_convnets.heads.ridge_head import HeadOptions, Pool, fit_ridge_head
from keras_convnets.labelling.advice import Advice, Embedded
from keras_convnets.runs.record import read_record
from tests.support import CLASSES, TINY, answers, textures, write_csv, write_shapes

WIDTH = 100


def around(centres, labels, rng):
    return normalize(centres[labels] + rng.normal(size=(len(labels), WIDTH))).astype("f")


@pytest.mark.parametrize("solver", [ridge.KernelRidge, ridge.StreamingRidge])
def test_targets_that_change_with_the_fold_equal_scikit_learn_refitted(solver):
    rng = np.random.default_rng(0)
    x, y = rng.normal(1, size=(2, 30, 12)).astype("f"), rng.normal(2, size=(30, 2)).astype("f")
    folds, mixing = np.where(np.arange(30) < 12, np.arange(30) % 3, -1), rng.normal(size=(18, 12))

    def targets(left_out):
        return np.vstack([y[:12], mixing @ (y[:12] * ~left_out[:12, None])], dtype="f")

    ours = solver(x, targets, folds)
    ((scores,),) = ours.out_of_fold((0, 1), [0.5], [np.zeros(30, bool)])
    for held in (folds == fold for fold in range(3)):
        theirs = Ridge(1.0).fit(np.vstack(x[:, ~held]), np.tile(targets(held)[~held], (2, 1)))
        np.testing.assert_allclose(scores[held], theirs.predict(x[0, held]), atol=2e-3)
        np.testing.assert_allclose(ours.fit((0, 1), 0.5, ~held)[0], theirs.coef_.T, atol=2e-3)


def fit_with_pool(x, labels, folds):
    """The pool is all the rows after the labelled ones, and none of it is known to be a copy."""
    pool = Pool(np.full(len(x) - len(labels), -1), PseudoLabeller(x, labels, 3).targets_without)
    return fit_ridge_head(x[None], labels, folds, HeadOptions(3), pool=pool)


@pytest.mark.parametrize("solver_limit", [8000, 1])
def test_a_folds_labels_do_not_reach_its_scores_through_the_pool(solver_limit, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_KERNEL_ROWS", solver_limit)
    rng, labels, folds = np.random.default_rng(0), np.arange(30) % 3, np.arange(30) // 6
    x = around(rng.normal(0, 0.3, (3, WIDTH)), labels, rng)
    x = np.vstack([x, x, x])  # the pool shows each labelled image again
    changed = np.where(folds == 0, (labels + 1) % 3, labels)
    before, after = (fit_with_pool(x, own, folds).estimate[:6] for own in (labels, changed))
    if solver_limit > 1:  # which nests the settings too
        np.testing.assert_allclose(before, after, atol=0.02)
    assert (before.argmax(1) == after.argmax(1)).mean() > 0.8


def test_a_pool_helps_and_does_not_swallow_a_rare_class():
    gains, recalls = [], []
    for seed in range(5):
        rng, labels = np.random.default_rng(seed), np.arange(12) % 3
        centres, truth = rng.normal(0, 0.35, (3, WIDTH)), np.arange(600) % 3
        x = around(centres, [*labels, *np.repeat([0, 1, 2], [300, 300, 30])], rng)
        folds, new = np.arange(12) // 3, around(centres, truth, rng)
        alone = fit_ridge_head(x[None, :12], labels, folds, HeadOptions(3))
        right = [
            fit.head.logits(new).argmax(1) == truth
            for fit in (fit_with_pool(x, labels, folds), alone)
        ]
        gains.append(right[0].mean() - right[1].mean())
        recalls.append([own[truth == 2].mean() for own in right])
    assert np.mean(gains) > 0.05
    assert np.subtract(*np.mean(recalls, 0)) > -0.1


def test_foreign_images_are_found_by_distance_and_by_examples():
    rng, own = np.random.default_rng(0), np.arange(160) % 2
    centres = rng.normal(0, 1, (3, WIDTH))
    labelled, pool = np.split(around(centres, own, rng), [60])
    far, near = (
        around(centres, [2] * 50, rng),
        around(centres[:1] + 0.5 * centres[2], [0] * 60, rng),
    )
    everything = np.vstack([pool, far, near[10:]])
    for rejected, caught in ((near[:0], slice(100, 150)), (near[:10], slice(100, None))):
        is_foreign = find_foreign(labelled, np.arange(60), rejected, everything)
        assert is_foreign[:100].mean() < 0.1 < 0.8 < is_foreign[caught].mean()


@given(st.integers(0, 2**16), st.integers(1, 12), st.integers(0, 25))
def test_asking_equals_the_plain_greedy_choice_and_takes_one_of_a_group(seed, count, labelled):
    rng = np.random.default_rng(seed)
    x, groups = normalize(rng.normal(size=(80, 30))), rng.integers(200, size=80)
    is_labelled, margins = np.arange(80) < labelled, rng.uniform(0, 0.3, 80)
    picks = next_to_label(x, groups, is_labelled, ~is_labelled, margins, count)
    assert len(set(groups[picks]) - set(groups[is_labelled])) == count
    weights = (np.exp(-8 * margins) if labelled >= 20 else 1) * ~is_labelled
    known = list(range(labelled))
    for pick in picks:
        covered = [(x @ x[[*known, row]].T).max(1) @ weights for row in range(80)]
        assert covered[pick] > max(np.where(np.isin(groups, groups[known]), -99, covered)) - 1e-4
        known.append(pick)


def test_advice_turns_up_an_unnamed_class_and_its_estimate_is_not_too_high():
    rng, truth = np.random.default_rng(0), np.repeat([0, 1, 2, 3], [900, 900, 900, 150])
    files = list(map(str, range(len(truth))))
    embedded = Embedded(
        files, around(rng.normal(0, 0.4, (4, WIDTH)), truth, rng), np.arange(len(truth))
    )
    labels = {file: f"c{truth[int(file)]}" for file in files[:2700:90]}
    for _ in range(3):
        labels |= {
            s.file: f"c{truth[int(s.file)]}" for s in Advice(embedded, labels).next_to_label(10)
        }
    assert "c3" in labels.values()
    advice = Advice(embedded, labels)
    guesses = advice.next_to_label(len(files))
    right = np.mean([s.label == f"c{truth[int(s.file)]}" for s in guesses])
    # The asked-for images are hard, so their own cross-validated score is further off.
    rows = list(map(int, labels))
    naive = cross_val_score(
        RidgeClassifier(0.08), embedded.vectors[rows], truth[rows], cv=LeaveOneOut()
    )
    assert len(guesses) == len(files) - 60 and naive.mean() < advice.accuracy < right


@pytest.fixture
def settings(transfer):
    return {**transfer, "teacher": "none"}


def label_table(path, files):
    return write_csv(path, [("path", "label"), *((file, file.parent.name) for file in files)])


def test_from_suggestions_to_a_model_that_knows_what_it_learned_from(copy, settings, tmp_path, cli):
    pool, table, run = copy / "train", tmp_path / "labels.csv", tmp_path / "run"
    shutil.copy(pool / "top/0.png", pool / "top/again.png")
    (pool / "film.mp4").write_bytes(b"no image")
    first = kc.suggest(pool, count=8, **settings)
    assert {(s.label, s.probability) for s in first} == {(None, None)}
    files = [pool / s.file for s in first]
    assert {file.parent.name for file in files} == set(CLASSES)
    second = kc.suggest(pool, label_table(table, files), 7, **settings)
    assert np.mean([s.label == (pool / s.file).parent.name for s in second]) > 0.7
    files += [pool / s.file for s in second]
    assert len({file.read_bytes() for file in files}) == 15

    command = ["train", label_table(table, files), "-o", run, "--unlabelled", pool]
    status, output, errors = cli(*command, *(f"--set={key}={x}" for key, x in settings.items()))
    assert status == 0 and "of 33 unlabelled images" in errors and "the hard ones" in output
    assert read_record(run)["result"]["images"] == 15
    assert kc.evaluate(run, copy / "val").top1 > 0.9
    # The pool was learned from, so its images are not scored as new ones.
    learned = len(Split.load(run / "split.npz").pool)
    assert learned > 25 and kc.evaluate(run, pool).images < 50 - learned
    assert cli(*command)[0] == 0
    assert "unlabelled images was" in cli(*command[:4])[2]


@pytest.mark.parametrize("images", [1, 2, 5])
def test_a_tiny_folder_and_stated_groups_give_one_image_of_each(images, settings, tmp_path):
    for number, image in enumerate(textures(images, 0)):
        Image.fromarray(image).save(tmp_path / f"part{number // 2}_{number}.png")
    asked = kc.suggest(tmp_path, group=r"(part\d)_", **settings)
    parts = [s.file.rpartition("_")[0] for s in asked]
    assert len(parts) == len(set(parts)) == (images + 1) // 2


def test_random_labels_score_as_chance_though_the_pool_has_copies_of_them(settings, tmp_path):
    images = textures(90, 0)
    for number, image in enumerate(images):
        Image.fromarray(image[:, ::-1]).save(tmp_path / f"{number}.jpg", quality=95)
    run = tmp_path.with_name(f"{tmp_path.name}-run")
    kc.train((images, np.arange(90) % 3), run, unlabelled=tmp_path, devices=2, **settings)
    assert len(Split.load(run / "split.npz").pool) > 70
    assert read_record(run)["result"]["top1"] < 0.48


def test_foreign_and_validation_images_are_not_learned(shapes, settings, tmp_path):
    pool = shutil.copytree(shapes / "val", tmp_path / "pool")
    write_shapes(pool / "new", 8, seed=5)
    for number, image in enumerate(textures(24, 0)):
        Image.fromarray(image).save(pool / f"{number}.png")
    model = kc.train(shapes, tmp_path / "run", unlabelled=pool, **settings)
    learned, foreign = Split.load(tmp_path / "run/split.npz").pool, sorted(pool.glob("*.png"))
    belong = as_numbers([content_digest(file) for file in pool.glob("new/*/*")])
    assert len(learned) > 18 and np.isin(learned, belong).all()
    assert answers(kc.predict(model, foreign)).count(None) > 12
    assert kc.evaluate(model, shapes).images == 21


def test_mistakes_with_a_pool_name_their_cause(shapes, settings, tmp_path):
    for call, cause in (
        (lambda: kc.train(shapes, tmp_path / "a", unlabelled=shapes, **TINY), "pretrained weights"),
        (lambda: kc.train(shapes, tmp_path / "a", unlabelled=tmp_path / "b"), "not a folder"),
        (lambda: kc.suggest(tmp_path, **settings), "no images"),
        (lambda: kc.suggest(shapes, tmp_path / "typo.csv", **settings), "does not exist"),
        (lambda: kc.suggest(shapes, count=0), "1 or more"),
        (lambda: kc.suggest(shapes, teacher="dino"), "dinov2-small"),
    ):
        with pytest.raises(kc.UserError, match=cause):
            call()


@pytest.mark.slow
def test_the_teacher_equals_transformers(photos):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    import safetensors.numpy

    from keras_convnets.features import dinov2
    from keras_convnets.models.pretrained.catalog import TEACHER
    from keras_convnets.models.pretrained.download import fetch

    images = np.stack([Image.open(x).convert("RGB").resize((224, 224)) for x in photos[:4]])
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    inputs = processor(list(images), do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**inputs)[0]
    ours = dinov2.embedder(safetensors.numpy.load_file(fetch(TEACHER)), "float32")(images)
    np.testing.assert_allclose(ours, np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]), atol=1e-3)


@pytest.mark.slow
def test_the_teacher_lifts_three_flowers_a_class_and_is_no_part_of_the_model(
    shared, googlenet_weights, tmp_path
):
    classes = [
        sorted(folder.iterdir()) for folder in sorted((shared / "data/flowers/train").iterdir())
    ]
    table = label_table(tmp_path / "labels.csv", [file for own in classes for file in own[:3]])
    new = label_table(tmp_path / "new.csv", [file for own in classes for file in own[-20:]])
    (tmp_path / "pool").mkdir()
    for file in (file for own in classes for file in own[3:33]):
        shutil.copy(file, tmp_path / "pool")
    options = {"weights": googlenet_weights, "image_size": 160, "validation": new}
    alone = kc.train(table, tmp_path / "alone", **options)
    taught = kc.train(
        table, tmp_path / "taught", unlabelled=tmp_path / "pool", devices=2, **options
    )
    assert taught.count_params() == alone.count_params()
    assert kc.evaluate(taught, new).top1 > kc.evaluate(alone, new).top1 + 0.05
