"""Each printed figure, against what `predict` answers or what chance allows."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import keras_convnets as kc
from tests.support import CLASSES, TINY, answers, pattern, shape_image, textures, write_shapes


def result_of(run):
    return json.loads((run / "run.json").read_text())["result"]


def write_faint_shapes(folder, per_class, seed, strength=0.12):
    """Shapes under so much noise that a model makes mistakes."""
    rng = np.random.default_rng(seed)
    for number, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index, noise in enumerate(textures(per_class, [seed, number])):
            pixels = strength * shape_image(number, rng, (32, 32)) + (0.5 - strength) * noise
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.bmp")
    return folder


@pytest.fixture(scope="module")
def probe(transfer):
    return {**transfer, "recipe": "linear-probe"}


@pytest.fixture(scope="module")
def faint(tmp_path_factory):
    root = tmp_path_factory.mktemp("faint")
    write_faint_shapes(root / "train", 30, 0), write_faint_shapes(root / "val", 30, 1)
    return root


@pytest.fixture(scope="module")
def plain(faint, probe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    kc.train(faint / "train", folder, **probe)
    return folder


@pytest.fixture(scope="module")
def promising(faint, probe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("promising")
    kc.train(faint, folder, **probe, recall="top:0.99", unsure=0.3)
    return folder


def labelled_answers(model, folder):
    files = sorted(folder.glob("*/*"))
    return list(zip((f.parent.name for f in files), answers(kc.predict(model, files)), strict=True))


def test_train_evaluate_and_the_report_give_one_expected_score(plain, faint, cli):
    result = result_of(plain)
    assert result["top1"] < result["expected_top1"] < result["top1_interval"][1]
    assert f"{result['expected_top1']:.1%}" in (plain / "report.html").read_text()
    assert (
        f"new images: {result['expected_top1']:.2%}"
        in cli("evaluate", faint / "train", "-m", plain)[1]
    )
    on_new = kc.evaluate(plain, faint / "val").to_dict()
    assert on_new["expected_top1"] == on_new["top1"]


@pytest.mark.parametrize("count", [1, 3])
def test_close_calls_are_settled_without_a_graph_as_predict_would(count, plain):
    predictor, crops = kc.open_predictor(plain), textures(count, 0)
    for eager, traced in zip(predictor.run_eagerly(crops), predictor.run(crops), strict=True):
        np.testing.assert_allclose(eager, traced, atol=1e-4, strict=True)


def test_three_photos_a_class_labelled_at_random_score_as_chance(probe, tmp_path):
    for seed in range(3):
        kc.train((textures(12, seed), np.arange(12) % 4), tmp_path / str(seed), **probe)
    assert np.mean([result_of(run)["top1"] for run in tmp_path.iterdir()]) < 0.45


def test_mirrored_and_turned_copies_labelled_at_random_score_as_chance(probe, tmp_path):
    images = textures(40, 0)
    copies = np.concatenate([images, images[:, :, ::-1], np.rot90(images, axes=(1, 2))])
    kc.train((copies, np.arange(120) % 4), tmp_path, **probe)
    assert result_of(tmp_path)["top1"] < 0.45 and result_of(tmp_path)["groups"] == 40
    low, high = result_of(tmp_path)["top1_interval"]
    assert high - low > 0.22  # as for 40 images; 120 would give 0.16


def test_a_warm_start_is_not_scored_on_what_its_parent_learned(tmp_path):
    data = textures(60, 0), np.arange(60) % 3
    settings = {**TINY, "crop": "whole", "flip": False, "dropout": 0, "learning_rate": 2e-3}
    parent = kc.train(data, tmp_path / "parent", **{**settings, "epochs": 25})
    is_right = np.array([p.top[0].name for p in kc.predict(parent, data[0])]) == data[1].astype(str)
    assert is_right.mean() > 0.7
    weights = shutil.copy(tmp_path / "parent/model.keras", tmp_path / "copy.keras")
    child = {**settings, "weights": weights, "seed": 1, "epochs": 1, "learning_rate": 1e-5}
    kc.train(data, tmp_path / "child", **child)
    assert result_of(tmp_path / "child")["top1"] < 0.6
    assert kc.evaluate(tmp_path / "child", data).images == result_of(tmp_path / "child")["images"]

    solved = {"recipe": "linear-probe", "image_size": 32, "precision": "float32"}
    kc.train(data, tmp_path / "grandchild", **solved, weights=tmp_path / "child")
    assert result_of(tmp_path / "grandchild")["images"] <= 15


def test_a_copied_model_keeps_its_own_score_after_a_second_run(plain, faint, probe, tmp_path):
    copied = shutil.copy(plain / "model.keras", tmp_path / "copied.keras")
    kc.train(faint / "train", tmp_path / "second", **probe, penalty=1000, views=2)
    assert result_of(tmp_path / "second")["top1"] != result_of(plain)["top1"]
    assert kc.evaluate(copied, faint / "train").top1 == result_of(plain)["top1"]


def test_other_weights_do_not_get_a_runs_scores(plain, faint):
    model = kc.load_model(plain)
    model.set_weights([0 * weight for weight in model.get_weights()])
    with pytest.raises(kc.UserError, match="these very weights"):
        kc.evaluate(model, faint / "train")
    assert kc.evaluate(model, faint / "train", split="train").top1 == pytest.approx(1 / 3)


def test_a_model_that_outlives_its_run_still_knows_what_it_learned(faint, probe, tmp_path):
    kc.train(faint / "train", tmp_path / "run", **probe)
    copied = shutil.copy(tmp_path / "run/model.keras", tmp_path / "copied.keras")
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(kc.UserError, match="was used in training"):
        kc.evaluate(copied, faint / "train")


def test_an_exports_stored_figures_are_called_the_models(plain, faint, tmp_path):
    export = kc.export(plain, tmp_path / "m.onnx", quantize="int8", min_agreement=0, budget=100)
    figures = kc.evaluate(export.path, faint / "train").to_dict()
    assert figures["model"].startswith("the model behind") and "not run" in figures["notes"][-1]
    # On memorised images rounding would change next to no answer.
    pairs = (kc.predict(model, faint / "val") for model in (plain, export.path))
    on_new = np.mean([a.top[0].name == b.top[0].name for a, b in zip(*pairs, strict=True)])
    assert export.estimated and export.agreement == pytest.approx(on_new, abs=0.12)


def test_train_evaluate_and_the_report_count_the_answers_that_predict_gives(
    promising, faint, tmp_path
):
    pairs = labelled_answers(promising, faint / "val")
    counts = Counter("unsure" if b is None else "right" if a == b else "wrong" for a, b in pairs)
    assert min(counts[key] for key in ("right", "wrong", "unsure")) > 0
    result = kc.evaluate(promising, faint)
    for figures in (result.to_dict(), result_of(promising)):
        assert figures["answers"] == pytest.approx({key: n / 90 for key, n in counts.items()})
    assert [row["recall"] for row in result.to_dict()["classes"]] == [
        pairs.count((name, name)) / 30 for name in CLASSES
    ]
    assert f"found {pairs.count(('top', 'top'))} of 30" in result_of(promising)["thresholds"][0]
    result.save(tmp_path / "report.html")
    for page in (tmp_path / "report.html", promising / "report.html"):
        matrix = page.read_text().partition('<table class="matrix">')[2].partition("</table>")[0]
        cells = [int(text or 0) for text in re.findall(r"<td[^>]*>(\d*)</td>", matrix)]
        assert cells == [pairs.count((a, b)) for a in CLASSES for b in [*CLASSES, None]]


def test_compare_goes_by_the_answers(plain, promising, faint):
    before, after = (
        np.array([a == b for a, b in labelled_answers(model, faint / "val")])
        for model in (plain, promising)
    )
    second = kc.compare([plain, promising], faint).to_dict()["models"][1]
    assert [len(second[key]) for key in ("fixed", "broken")] == [
        sum(after > before),
        sum(after < before),
    ]
    assert second["broken"] and second["answers"]["right"] == after.mean()


def test_two_promises_are_reported_under_the_rule_that_answers(plain, faint, probe, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    kc.train(faint / "train", run, **probe, recall="top:0.95,bottom:0.95")
    said = " ".join(result_of(run)["thresholds"])
    for row in kc.evaluate(run, faint / "train").to_dict()["thresholds"]:
        assert row["found"] < 29 and f"found {row['found']} of 30" in said
    assert "cannot all hold" in said


def test_a_validation_split_that_breaks_a_promise_is_the_first_thing_said(
    shapes, transfer, tmp_path, cli
):
    other = tmp_path / "other"
    write_shapes(other, 20, 5, ["top", "bottom", "upright"])  # two classes changed places
    command = ["train", shapes / "train", "-o", tmp_path / "run", "--validation", other]
    command += ["--recipe=linear-probe", *(f"--set={k}={v}" for k, v in transfer.items())]
    first, second, third = cli(*command, "--set=recall=top:0.9")[1].splitlines()[:3]
    found = labelled_answers(tmp_path / "run", other).count(("top", "top"))
    assert f"break the promise for top: {found} of 20" in first
    assert "out of fold, 100%" in second and third.startswith("Likely cause")


def test_normal_bounds_what_passes_and_keeps_the_defect_types(plain, faint, probe, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    kc.train(faint / "train", run, **probe, normal="upright", recall=0.95)
    before, after = (labelled_answers(model, faint / "val") for model in (plain, run))
    passed = [sum(a != "upright" == b for a, b in pairs) for pairs in (before, after)]
    assert passed[1] <= 5 and passed[1] < passed[0]
    assert all(old == new for old, new in zip(before, after, strict=True) if old[1] != "upright")
    (row,) = kc.evaluate(run, faint / "val").to_dict()["thresholds"]
    assert (row["images"], row["images"] - row["found"]) == (60, passed[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recall": 0.9}, "set `normal` too"),
        ({"normal": "uprigt"}, "Did you mean 'upright'"),
        ({"normal": "top", "recall": "top:0.9"}, "is the normal class"),
    ],
)
def test_an_unclear_promise_is_refused(settings, message, shapes, probe, tmp_path):
    with pytest.raises(kc.UserError, match=message):
        kc.train(shapes, tmp_path, **probe, **settings)


@pytest.mark.parametrize("per_class", [1, 3])
def test_one_image_or_group_a_class_gives_a_model_and_says_why_no_score(
    per_class, transfer, tmp_path, cli
):
    write_shapes(tmp_path / "data", per_class, 0)
    command = ["train", tmp_path / "data", "-o", tmp_path / "run", "--set=group=data/(\\w+)"]
    status, output, _ = cli(*command, *(f"--set={k}={v}" for k, v in transfer.items()))
    assert status == 0 and output.startswith("There is no score") and "%" not in output
    assert all(a == b for a, b in labelled_answers(tmp_path / "run", tmp_path / "data"))


def test_the_cache_tells_arrays_of_the_same_bytes_apart(probe, tmp_path, monkeypatch):
    images, labels = np.stack([pattern(16, 64, n) for n in range(12)]), np.arange(12) % 2
    settings, other = {**probe, "image_size": (32, 32)}, images.reshape(12, 32, 32, 3)
    kc.train((images, labels), tmp_path / "first", **settings)
    warm = kc.train((other, labels), tmp_path / "warm", **settings)
    cold = kc.train((other, labels), tmp_path / "cold", **settings, embedding_cache_gb=0)
    np.testing.assert_allclose(warm(other), cold(other), atol=1e-3)


def test_a_file_that_changes_during_a_run_is_not_kept_under_its_old_digest(
    copy, probe, tmp_path, monkeypatch
):
    from keras_convnets.data.images.image_set import PixelCache

    def settle_and_change(*arguments, settle=PixelCache.settle):
        settle(*arguments)
        shutil.copy(copy / "val/top/0.png", copy / "train/bottom/0.png")

    monkeypatch.setattr(PixelCache, "settle", settle_and_change)
    with pytest.raises(kc.UserError, match=r"0\.png changed during the run"):
        kc.train(copy, tmp_path / "run", **probe, embedding_cache_gb=0)
