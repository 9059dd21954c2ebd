import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import filelock
import keras
import pytest
import safetensors.numpy
import tensorflow as tf

import keras_convnets as kc
from keras_convnets.api.training import _explained_failures
from tests.support import EXACT, TINY, assert_same_state, history_of, small, train_command

# Everything that has state or randomness, and a checkpoint after every step.
STATEFUL = {
    "model": "vgg11-bn",
    "epochs": 3,
    "averaging": 0.9,
    "mixup": 0.2,
    "erasing": 0.5,
    "schedule": "plateau",
    "decay_epochs": 1,
    "checkpoint_minutes": 0,
}


def state_of(folder):
    arrays = safetensors.numpy.load_file(folder / "checkpoint.safetensors")
    weights = kc.load_model(folder).get_weights()
    return (
        history_of(folder),
        {k: v.tobytes() for k, v in arrays.items()},
        [w.tobytes() for w in weights],
    )


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    kc.train(shapes, folder, **{**TINY, **STATEFUL})
    return state_of(folder)


def at_step(wanted, action):
    steps = iter(range(1, 10**6))
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: next(steps) == wanted and action()
    )


@pytest.mark.slow
def test_signals_save_and_the_run_continues_exactly(shapes, tmp_path, unbroken):
    settings = {**TINY, **STATEFUL, "checkpoint_minutes": 10}
    # The second lands on an epoch's last step, before its validation.
    for number, steps, exit_ in (
        (signal.SIGINT, 4, KeyboardInterrupt),
        (signal.SIGTERM, 8, SystemExit),
    ):
        with pytest.raises(exit_):
            kc.train(
                shapes,
                tmp_path,
                **settings,
                callbacks=[at_step(steps, lambda n=number: signal.raise_signal(n))],
            )
    assert len(history_of(tmp_path)) == 1
    kc.train(shapes, tmp_path, **settings)
    assert state_of(tmp_path) == unbroken


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(shapes, tmp_path, unbroken):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_step(9, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1])))
    try:
        with pytest.raises(OSError, match="too large"):
            kc.train(shapes, tmp_path, **{**TINY, **STATEFUL}, callbacks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob(".partial*"))
    kc.train(shapes, tmp_path, **{**TINY, **STATEFUL})
    assert state_of(tmp_path) == unbroken


def test_a_used_folder_refuses_other_settings_or_data_but_takes_more_epochs(shapes, run, tmp_path):
    folder, settings = shutil.copytree(run, tmp_path / "run"), {**TINY, "epochs": 8}
    with pytest.raises(kc.UserError, match="seed was 0, now 1"):
        kc.train(shapes, folder, **settings, seed=1)
    with pytest.raises(kc.UserError, match="epochs was 8, now 2"):
        kc.train(shapes, folder, **TINY)
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "train/upright/0.png").unlink()
    with pytest.raises(kc.UserError, match="training images was 48, now 47"):
        kc.train(data, folder, **settings)
    with filelock.FileLock(folder / ".lock"), pytest.raises(kc.UserError, match="Another run"):
        kc.train(shapes, folder, **settings)
    kc.train(shapes, folder, recipe=folder / "recipe.toml", epochs=9)
    assert history_of(folder)[:-1] == history_of(run)


def test_a_model_without_resume_state_is_never_overwritten(shapes, run, tmp_path):
    shutil.copy(run / "model.keras", tmp_path)
    with pytest.raises(kc.UserError, match="no run to resume"):
        kc.train(shapes, tmp_path, **TINY)


def test_a_weights_file_that_changed_is_refused(shapes, tmp_path):
    source = tmp_path / "source.keras"
    settings = {**TINY, "recipe": "finetune", "image_size": 32, "weights": source, "epochs": 1}
    small(kc.VGG11, seed=1).save(source)
    kc.train(shapes, tmp_path / "run", **settings)
    small(kc.VGG11, seed=2).save(source)
    with pytest.raises(kc.UserError, match="have changed since"):
        kc.train(shapes, tmp_path / "run", **{**settings, "epochs": 2})


@pytest.mark.parametrize("name", ["run.json", "split.npz", "scores.npz", "checkpoint.safetensors"])
def test_a_damaged_file_in_a_run_folder_is_named(name, shapes, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / name).write_bytes(b"")
    for command in (
        lambda: kc.train(shapes, folder, **{**TINY, "epochs": 8}),
        lambda: kc.evaluate(folder, shapes),
    ):
        with pytest.raises(kc.UserError, match=f"{name} is .*damaged"):
            command()


def test_a_history_saved_again_by_a_spreadsheet_changes_nothing(shapes, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    text = (folder / "history.csv").read_text()
    (folder / "history.csv").write_text(text.replace(",", ";").replace(".", ","), "utf-16")
    assert kc.evaluate(folder, shapes).history == history_of(run)


@pytest.mark.parametrize(
    ("kind", "raised", "message"),
    [
        (tf.errors.UnavailableError, kc.UserError, "(?s)Lost contact.*the cause"),
        (tf.errors.InvalidArgumentError, tf.errors.InvalidArgumentError, "the cause"),
    ],
)
def test_only_connection_errors_are_called_a_lost_worker(kind, raised, message):
    with (
        pytest.raises(raised, match=message),
        _explained_failures(SimpleNamespace(has_remote=True)),
    ):
        raise kind(None, None, "the cause")


def wait_for(condition, processes):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline and all(p.poll() is None for p in processes)
        time.sleep(0.001)


def after_a_new_checkpoint(folder, processes):
    path = folder / "checkpoint.safetensors"
    before = path.stat().st_mtime_ns if path.exists() else 0
    wait_for(lambda: path.exists() and path.stat().st_mtime_ns != before, processes)


@pytest.mark.slow
def test_kill_9_at_random_moments_and_during_saves(shapes, tmp_path):
    settings, rng = {**STATEFUL, "epochs": 8, "decay_epochs": 2}, random.Random(0)
    killed, command = tmp_path / "killed", train_command(shapes, tmp_path / "killed", **settings)
    for during_a_save in (True, False, True):
        with subprocess.Popen(command) as process:
            after_a_new_checkpoint(killed, [process])
            time.sleep(rng.uniform(0, 0.1))
            if during_a_save:
                wait_for(lambda: list(killed.glob(".partial*")), [process])
            process.kill()
    subprocess.run(command, check=True)
    kc.train(shapes, tmp_path / "unbroken", **{**TINY, **settings})
    assert state_of(killed) == state_of(tmp_path / "unbroken")
    assert not list(killed.glob(".partial*"))


@pytest.fixture
def start_workers():
    started = []

    def start(command, caches=(None, None)):
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            own = {"KERAS_CONVNETS_CACHE": str(caches[index])} if caches[index] else {}
            started.append(
                subprocess.Popen(
                    command,
                    env={**os.environ, "TF_CONFIG": config, **own},
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(workers):
    errors = [worker.communicate(timeout=400)[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], errors
    return errors


@pytest.mark.slow
def test_two_workers_equal_one_device(shapes, tmp_path, start_workers):
    settings, one, two = (
        {**EXACT, "model": "googlenet-bn-4a", "epochs": 1},
        tmp_path / "1",
        tmp_path / "2",
    )
    finish(start_workers(train_command(shapes, two, **settings)))
    kc.train(shapes, one, **{**TINY, **settings})
    assert_same_state(
        *(safetensors.numpy.load_file(f / "checkpoint.safetensors") for f in (one, two))
    )
    assert history_of(two)[0] == pytest.approx(history_of(one)[0], abs=1e-5)


@pytest.mark.slow
def test_two_workers_solve_and_fine_tune_as_one_device_does(
    shapes, transfer, tmp_path, start_workers, monkeypatch
):
    settings = {**transfer, "recipe": "transfer", "epochs": 1, "dropout": 0}
    caches = tmp_path / "cold", tmp_path / "warm"
    monkeypatch.setenv("KERAS_CONVNETS_CACHE", str(caches[1]))
    kc.train(shapes, tmp_path / "1", **{**TINY, **settings})
    for file in sorted(caches[1].glob("embeddings/*/*"))[:20]:
        file.unlink()
    errors = finish(start_workers(train_command(shapes, tmp_path / "2", **settings), caches))
    assert 0 < int(re.search(r"Embedding (\d+) views", errors[0])[1]) <= 20
    assert history_of(tmp_path / "2")[0] == pytest.approx(history_of(tmp_path / "1")[0], abs=1e-3)


@pytest.mark.slow
def test_sigterm_ends_workers_that_are_embedding(shapes, transfer, tmp_path, start_workers):
    settings = {**transfer, "recipe": "transfer", "views": 500, "embedding_cache_gb": 0}
    workers = start_workers(train_command(shapes, tmp_path, **settings))
    assert any("Embedding" in line for line in workers[0].stderr)
    for worker in workers:
        worker.terminate()
    assert [worker.wait(60) for worker in workers] == [-signal.SIGTERM] * 2


def test_a_history_that_another_program_holds_does_not_end_the_run(shapes, tmp_path, monkeypatch):
    def replace(draft, target, replace=Path.replace):
        if Path(target).name == "history.csv":
            raise PermissionError  # as on Windows, while Excel has it open
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", replace)
    kc.train(shapes, tmp_path, **{**TINY, "epochs": 1})
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_losing_a_worker_loses_nothing(shapes, tmp_path, start_workers):
    settings = {**STATEFUL, "model": "vgg11"}
    command = train_command(shapes, tmp_path / "broken", **settings)
    chief, other = start_workers(command)
    after_a_new_checkpoint(tmp_path / "broken", [chief, other])
    other.kill()
    assert "Lost contact" in chief.communicate(timeout=400)[1]
    finish(start_workers(command))
    finish(start_workers(train_command(shapes, tmp_path / "unbroken", **settings)))
    assert state_of(tmp_path / "broken") == state_of(tmp_path / "unbroken")
