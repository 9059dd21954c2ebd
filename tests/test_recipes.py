import pytest

import keras_convnets as kc
from keras_convnets.recipes.loading import built_in_recipes, load_recipe, parse_settings
from keras_convnets.recipes.schema import Affects, Recipe
from keras_convnets.training.sgd import schedule
from tests.support import ROOT, small


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_resolved_recipe_reads_back_unchanged(name, tmp_path):
    (tmp_path / "r.toml").write_text(load_recipe(name).to_toml())
    assert load_recipe(tmp_path / "r.toml") == load_recipe(name)


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "w").mkdir()
    small(kc.VGG11).save(tmp_path / "w/a.keras")
    text = f"\ufeffbase = 'scratch'\r\n\r\nepochs = 3\r\nweights = '{tmp_path}\\w\\a.keras'\r\n"
    (tmp_path / "r.toml").write_bytes(text.encode())
    expected = load_recipe("scratch", {"epochs": 3, "weights": tmp_path / "w/a.keras"})
    assert load_recipe(tmp_path / "r.toml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epoch = 3", "Did you mean 'epochs'"),
        (b"epochs = 0", "epochs = 0"),
        (b"", "no keys"),
        (b"learning_rate = 0,01", "line 1"),
        (b"learning_rate = nan", "finite"),
        (b"model = 'vgg61'", "Unknown model"),
        (b"base = 'scrach'", "Did you mean 'scratch'"),
        (b'weights = "C:\\Users\\a.keras"', "single quotes"),
        (b'weights = "runs\\best.keras"', "single quotes"),
        ("epochs = 3".encode("utf-16"), "UTF-8"),
        (b"format_version = 99", "Upgrade"),
        (b"group = 'part(['", "no regular expression"),
        (b"recall = 'defect'", "CLASS:SHARE"),
        (b"recall = 'defect:95'", "less than or equal to 1"),
    ],
)
def test_mistakes_name_their_cause(content, message, tmp_path):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(kc.UserError, match=message):
        load_recipe(tmp_path / "r.toml")


def test_settings_from_the_command_line_take_their_keys_types():
    texts = ["scale=[256, 384]", "flip=false", "learning_rate=1e-2", "dropout=0"]
    recipe = load_recipe("vgg-paper", parse_settings(texts))
    assert (recipe.scale, recipe.flip, recipe.learning_rate, recipe.dropout) == (
        (256, 384),
        False,
        0.01,
        0,
    )
    assert load_recipe("vgg-paper", parse_settings(["scale=384"])).scale == (384, 384)


def test_random_layers_are_never_frozen():
    assert load_recipe("finetune", {"weights": "none"}).freeze == "none"


def test_the_manual_describes_every_key():
    manual = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in Recipe.model_fields if f"`{key}`" not in manual] == []


def history(*accuracies):
    return [{"val_accuracy": accuracy, "val_loss": 1.0} for accuracy in accuracies]


def test_googlenets_rate_falls_4_percent_every_8_epochs():
    factors = [
        schedule.rate_factor(load_recipe("googlenet-paper"), history(*[0] * n), 0, 10)
        for n in (7, 8, 16)
    ]
    assert factors == pytest.approx([1, 0.96, 0.96**2])


def test_vggs_rate_is_divided_by_10_three_times_and_then_the_run_stops():
    recipe, rows, factors = load_recipe("vgg-paper", {"decay_epochs": 1}), [], []
    while not schedule.is_finished(recipe, rows):
        factors.append(schedule.rate_factor(recipe, rows, 0, 10))
        rows += history(0.5)
    assert factors == pytest.approx([1, 1, 0.1, 0.01, 0.001])


def test_warm_up_then_cosine():
    recipe = load_recipe("scratch", {"epochs": 5, "warmup_epochs": 1})
    factors = [
        schedule.rate_factor(recipe, history(*[0] * e), s, 10)
        for e, s in ((0, 0), (0, 9), (3, 0), (4, 9))
    ]
    assert factors == pytest.approx([0.1, 1, 0.5, 0], abs=0.002)


def test_early_stopping_waits_its_patience():
    recipe = load_recipe("scratch", {"early_stopping": 2})
    assert not schedule.is_finished(recipe, history(0.5, 0.4, 0.6, 0.6))
    assert schedule.is_finished(recipe, history(0.5, 0.4, 0.6, 0.6, 0.5))


def test_every_key_says_what_it_affects():
    tags = {
        key: [m for m in field.metadata if isinstance(m, Affects)]
        for key, field in Recipe.model_fields.items()
    }
    assert [key for key, own in tags.items() if len(own) != 1] == []


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("image_size=96", 96),
        ("image_size=[96, 160]", (96, 160)),
        ("image_size=96x160", (96, 160)),
        ("recall=a, b: c:0.9,d:1", {"a, b: c": 0.9, "d": 1}),
        (r"group=(part\d+)_", r"(part\d+)_"),
    ],
)
def test_new_settings_are_read_and_written_back(text, value, tmp_path):
    recipe = load_recipe(settings=parse_settings([text]))
    (tmp_path / "r.toml").write_text(recipe.to_toml())
    assert getattr(recipe, text.partition("=")[0]) == value
    assert load_recipe(tmp_path / "r.toml") == recipe


def test_the_default_is_sized_by_steps_and_trains_more_of_the_network_on_more_images():
    small_set, large, huge = (load_recipe().sized_for(n) for n in (200, 20_000, 100_000))
    assert small_set.epochs * 13 >= small_set.steps > 6 * 13 and large.epochs == 2
    assert [r.freeze for r in (small_set, large, huge)] == ["early", "shallow", "none"]
    assert load_recipe(settings={"epochs": 50}).sized_for(200).epochs == 50


def test_fewer_images_get_more_views_and_vgg_fewer_than_googlenet():
    def views(recipe, model):
        chosen = load_recipe(recipe, {"model": model})
        return [chosen.sized_for(images).views for images in (100, 800, 5000)]

    assert views("transfer", "googlenet") == [4, 4, 1]
    assert views("transfer", "vgg16") == [4, 2, 1]
    assert views("linear-probe", "googlenet") == [4, 2, 1]


def test_weights_imply_their_network_unless_it_is_stated(run):
    implied = load_recipe("googlenet-paper", {"weights": run})
    assert (implied.model, implied.width) == ("vgg11", 0.125)
    assert load_recipe(settings={"weights": run, "model": "vgg13"}).model == "vgg13"
    assert load_recipe(settings={"weights": "bvlc"}).model == "googlenet"
