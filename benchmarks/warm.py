"""Comparisons of work that a running program repeats. Start-up is not timed."""

from pathlib import Path

from PIL import Image

from benchmarks.harness import Bench, Contender, report, time_once, time_warm, worker


def _ours(function: str, **job: object) -> list[Contender]:
    """With no setting, as in Python; and with oneDNN switched on, as on the command line."""
    contenders = []
    for name, choice in (("keras_convnets", ""), ("the same with oneDNN switched on", "1")):
        contenders.append(worker(name, f"ours.{function}", **job))
        contenders[-1].environment = {"TF_ENABLE_ONEDNN_OPTS": choice}
    return contenders[: 1 if job.get("precision") == "bfloat16" else 2]


def _against_torchvision(
    bench: Bench, function: str, title: str, *others: Contender, **job: object
) -> None:
    job["precision"] = bench.precision
    contenders = _ours(function, **job)
    for setting in ("channels-first", "channels-last", "compiled")[: 3 if bench.compiles else 2]:
        contenders.append(
            worker(f"torchvision, {setting}", f"torch_peers.{function}", **job, setting=setting)
        )
    time_warm(contenders := [*contenders, *others], bench.rounds)
    report(title, contenders)


def vgg_step(bench: Bench) -> None:
    title = "Training step, VGG16, batch 16, per image"
    _against_torchvision(bench, "training_step", title, network="vgg16", batch=16)


def googlenet_step(bench: Bench) -> None:
    title = "Training step, batch-norm GoogLeNet, batch 32, per image"
    _against_torchvision(bench, "training_step", title, network="googlenet-bn", batch=32)


def googlenet_predict(bench: Bench) -> None:
    title = "Predicting 64 arrays, batch-norm GoogLeNet, per image"
    path, network = bench.scratch / "torchvision.onnx", "googlenet-bn"
    time_once(worker("export", "torch_peers.export_onnx", network=network, path=path))
    onnx = [worker("torchvision, in ONNX Runtime", "runtimes.onnx_runtime", path=path, times=4)]
    others = onnx if bench.precision == "float32" else []
    _against_torchvision(bench, "predict_arrays", title, *others, network=network, images=64)


def vgg_files(bench: Bench) -> None:
    folder, precision = bench.folder_of(48), bench.precision
    contenders = [
        *_ours("predict_named", model="vgg16", source=folder, times=1, precision=precision),
        worker("timm", "torch_peers.predict_files", folder=folder, precision=precision),
    ]
    time_warm(contenders, bench.rounds)
    report("Predicting 48 files, VGG16, per file", contenders)


def one_file(bench: Bench) -> None:
    run, export, photos = bench.scratch / "run", bench.scratch / "model.onnx", bench.photos(24)
    job = {"files": photos, "weights": bench.googlenet, "run": run, "export": export}
    time_once(worker("train", "ours.default_googlenet", **job))
    contenders = [
        *_ours("predict_named", model=run, source=photos[0], times=20),
        worker("its ONNX export", "ours.predict_named", model=export, source=photos[0], times=20),
    ]
    time_warm(contenders, bench.rounds)
    report("One file, a default GoogLeNet by its run folder's name", contenders)


def dense(bench: Bench) -> None:
    job = {"files": bench.photos(6), "precision": bench.precision}
    contenders = [
        *_ours("dense", **job),
        worker("timm", "torch_peers.dense", **job),
    ]
    time_warm(contenders, bench.rounds)
    report("Dense testing at 256 with the mirror image, VGG16, per file", contenders)


def one_image(bench: Bench) -> None:
    for network, times in (("googlenet-bn", 20), ("vgg16", 5)):
        job, path = {"network": network, "times": times}, bench.scratch / f"{network}.onnx"
        time_once(worker("export", "ours.export", network=network, path=path))
        contenders = [
            *_ours("predict_one", **job),
            worker("a traced Keras call", "keras_peers.traced_call", **job),
            worker("ONNX Runtime, our export", "runtimes.onnx_runtime", path=path, times=times),
        ]
        time_warm(contenders, bench.rounds)
        report(f"One image, {network}, float32", contenders)


def int8(bench: Bench) -> None:
    own, stock = bench.scratch / "own.tflite", bench.scratch / "stock.tflite"
    calibration = bench.folder_of(8)
    for network in ("googlenet-bn", "googlenet"):
        time_once(worker("export", "ours.export", network=network, path=own, int8_on=calibration))
        time_once(worker("stock conversion", "keras_peers.stock_int8", network=network, path=stock))
        contenders = [litert("keras_convnets", own), litert("stock int8 conversion", stock)]
        if network == "googlenet-bn":
            contenders.append(worker("torchvision, quantised", "torch_peers.quantised", times=50))
        time_warm(contenders, bench.rounds)
        report(f"int8, one image, {network}", contenders)


def litert(name: str, path: Path) -> Contender:
    return worker(name, "runtimes.litert", path=path, times=50)


def augmented_input(bench: Bench) -> None:
    """Our pixel cache against files that were resized beforehand to the size that it keeps."""
    for photo in sorted(bench.data.glob("train/*/*.jpg")):
        image, copy = Image.open(photo), bench.scratch / photo.relative_to(bench.data)
        long_side = max(image.size) * 448 // min(image.size)
        image.thumbnail((long_side, long_side))
        copy.parent.mkdir(parents=True, exist_ok=True)
        image.save(copy, quality=90)
    contenders = [
        worker("keras_convnets", "ours.augmented_input", folder=bench.data),
        worker("DataLoader", "torch_peers.augmented_input", folder=bench.scratch),
    ]
    time_warm(contenders, bench.rounds)
    report("Augmented input after the first epoch, per image", contenders)


JOBS = (
    vgg_step,
    googlenet_step,
    googlenet_predict,
    vgg_files,
    dense,
    one_file,
    one_image,
    int8,
    augmented_input,
)
