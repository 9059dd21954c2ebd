"""The README's and the manual's examples, in reading order, on a few small images."""

import os
import re
import shlex
import shutil
import tomllib

import numpy as np
import pytest
from PIL import Image

import keras_convnets as kc
from keras_convnets.recipes import loading, schema
from keras_convnets.training.tuning.space import read_space
from tests.support import ROOT, run_python, shape_image, write_shapes

README = (ROOT / "README.md").read_text()
PAGES = [
    ROOT / "README.md",
    *(ROOT / link for link in re.findall(r"^\| \[.*?\]\((.*?)\)", README, re.M)),
]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_readme_lists_every_page_and_links_lead_somewhere():
    assert set((ROOT / "docs").glob("*.md")) <= set(PAGES)
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_toml_examples_are_valid():
    examples = [
        tomllib.loads(code) for page in PAGES for kind, code in blocks(page) if kind == "toml"
    ]
    assert examples
    for example in examples:
        if "base" in example:
            loading.load_recipe(example.pop("base"), example)
        else:
            read_space(example, loading.load_recipe(), ())


@pytest.mark.slow
def test_every_example_runs(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val")):
        write_shapes(tmp_path / "flowers" / split, 4 - 2 * seed, seed, ["roses", "tulips"])
    Image.fromarray(shape_image(0, np.random.default_rng(9), (240, 260))).save("rose.jpg")
    validate = schema.validate
    short = {"epochs": 1, "batch_size": 2, "views": 1, "tuning_fraction": 0.2, "image_size": 96}
    for module in (schema, loading):
        monkeypatch.setattr(module, "validate", lambda values: validate({**values, **short}))
    for page in PAGES:
        names = {}
        for kind, code in blocks(page):
            if kind == "python" and "import mediapipe" not in code:
                exec(compile(code, str(page), "exec"), names)
            elif kind == "python" and (python := os.environ.get("MEDIAPIPE_PYTHON")):
                script = f"import os; os.chdir({str(tmp_path)!r})\n{code}print(label)"
                names["label"] = run_python(script, python=python).strip()
            if page.name == "deployment.md" and "label" in names:  # each runtime's snippet
                assert names.pop("label") == kc.predict("runs/flowers", "rose.jpg")[0].label
            for line in code.splitlines() if kind == "sh" else ():
                program, *arguments = shlex.split(line, comments=True)
                status, _, errors = cli(*arguments)
                assert (program, status) == ("keras-convnets", 0), f"{line}\n{errors}"
    shutil.rmtree(tmp_path / "runs")
