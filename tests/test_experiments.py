import gzip
import json
import os
import subprocess

import pytest
import yaml

from keras_convnets.demo import CLASS_NAMES, fashion_sample
from keras_convnets.recipes.loading import load_recipe
from tests.support import ROOT, load_script

FOLDER = ROOT / "training"
TOY = [
    f"--set={setting}"
    for setting in (
        "epochs=1",
        "width=0.0625",
        "image_size=32",
        "batch_size=24",
        "precision=float32",
    )
]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return lambda name, *arguments: load_script(FOLDER / name).main(list(map(str, arguments)))


@pytest.mark.slow
def test_the_googlenet_ensemble(script, shapes, tmp_path, capsys):
    script("googlenet_ensemble.py", shapes, tmp_path, *TOY, "--set=model=googlenet-4a")
    assert len(capsys.readouterr().out.splitlines()) == 3 * 8
    assert load_recipe(tmp_path / "googlenet-7/recipe.toml").width > 0.0625


@pytest.mark.slow
def test_the_vgg_stages_and_their_fusion(script, shapes, tmp_path, capsys):
    script("vgg_stages.py", shapes, tmp_path, *TOY)
    assert len(capsys.readouterr().out.splitlines()) == 6 * 3
    first, last = (
        load_recipe(tmp_path / f"E-{stage}/recipe.toml") for stage in ("256", "jittered")
    )
    assert first.init_from.endswith("A-256")
    assert (last.weights, last.scale, last.learning_rate) == (
        str(tmp_path / "E-384"),
        (37, 73),
        1e-3,
    )
    script("vgg_fusion.py", shapes, tmp_path, *TOY)
    output, errors = capsys.readouterr()
    assert output.count("ensemble") == 3 and "Training" not in errors


def test_the_fashion_mnist_script(script, tmp_path, capsys):
    for split, sample in (("train", "train"), ("t10k", "test")):
        images, names = (array[:60] for array in fashion_sample(sample))
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + images.tobytes())
        )
        labels = bytes(map(CLASS_NAMES.split(",").index, names))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    recipes = [load_recipe(path) for path in sorted((FOLDER / "recipes").iterdir())]
    (tmp_path / "toy.toml").write_text(
        recipes[-1].with_settings({"epochs": 1, "width": 0.0625}).to_toml()
    )
    script(
        "fashion_mnist.py", tmp_path / "toy.toml", tmp_path / "run", "--data", tmp_path, "--test"
    )
    assert "of 60 images" in capsys.readouterr().out


def run_slurm_file(folder, worker):
    """The lines that the script prints, with mocks for Slurm's commands and for the worker."""
    mocks = {
        "scontrol": 'if [ $1 = show ]; then echo a; echo b; else echo "$@"; fi',
        "srun": 'test $2 = --cpus-per-task=32 && shift 2 && SLURM_PROCID=1 exec "$@"',
        "scancel": f"touch '{folder}/signalled'",
        "keras-convnets": worker,
    }
    for name, body in mocks.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "[a,b]", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "32"}
    command = ["bash", FOLDER / "cluster/slurm.sbatch", "my data"]
    environment = {"PATH": f"{folder}:{os.defpath}", **job}
    return subprocess.check_output(command, env=environment, text=True, timeout=30).splitlines()


def test_near_the_time_limit_the_slurm_job_saves_and_then_requeues(tmp_path):
    worker = (
        f"kill -USR1 $PPID; until [ -e '{tmp_path}/signalled' ]; do sleep 0.05; done; echo saved"
    )
    assert run_slurm_file(tmp_path, worker) == ["saved", "requeue 7"]


def test_the_slurm_file_gives_each_worker_its_cluster(tmp_path):
    config, data = run_slurm_file(tmp_path, 'echo "$TF_CONFIG"; echo "$2"')
    assert json.loads(config) == {
        "cluster": {"worker": ["a:12345", "b:12345"]},
        "task": {"type": "worker", "index": 1},
    }
    assert data == "my data"


def test_the_kubernetes_job_names_its_own_pods():
    service, job = yaml.safe_load_all((FOLDER / "cluster/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["requests"].keys() >= {"cpu", "memory"}
    text = container["env"][1]["value"]
    hosts = [
        address.split(":")[0]
        for address in json.loads(text.replace("$(INDEX)", "0"))["cluster"]["worker"]
    ]
    assert hosts == [
        f"{job['metadata']['name']}-{i}.{service['metadata']['name']}"
        for i in range(job["spec"]["completions"])
    ]
