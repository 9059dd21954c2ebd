"""The same jobs in torchvision and timm."""

import os
from collections.abc import Callable

import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from benchmarks.work import Work, repeated

_BATCH = 16
_NORMALIZED = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
_GOOGLENET = {"aux_logits": False, "init_weights": False}


def _layout(setting: str) -> torch.memory_format:
    return torch.contiguous_format if setting == "channels-first" else torch.channels_last


def _network(name: str, setting: str) -> torch.nn.Module:
    models = torchvision.models
    model = models.vgg16() if name == "vgg16" else models.googlenet(**_GOOGLENET)
    return model.to(memory_format=_layout(setting))


def _loader(folder: str, transform: Callable, **options: bool) -> DataLoader:
    images = torchvision.datasets.ImageFolder(folder, transform)
    return DataLoader(images, _BATCH, num_workers=os.cpu_count() or 1, **options)


def training_step(network: str, batch: int, precision: str, setting: str) -> Work:
    model = _network(network, setting)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True)
    forward = torch.compile(model) if setting == "compiled" else model
    images = torch.randn(batch, 3, 224, 224).to(memory_format=_layout(setting))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(forward(images), torch.arange(batch))
        loss.backward()
        optimizer.step()

    return repeated(step, 1, batch)


def predict_arrays(network: str, images: int, precision: str, setting: str) -> Work:
    dtype = getattr(torch, precision)
    model = _network(network, setting).eval().to(dtype)
    forward = torch.compile(model, options={"freezing": True}) if setting == "compiled" else model
    pixels = torch.randint(0, 256, (_BATCH, 3, 224, 224), dtype=torch.uint8)
    pixels = pixels.to(memory_format=_layout(setting))

    @torch.no_grad()
    def batch() -> None:
        forward((pixels.to(dtype) - 116) / 58).softmax(1).topk(5)

    return repeated(batch, images // _BATCH, _BATCH)


def export_onnx(network: str, path: str) -> None:
    model, images = _network(network, "channels-first").eval(), torch.zeros(_BATCH, 3, 224, 224)
    torch.onnx.export(model, (images,), path, input_names=["image"], dynamo=False)


def quantised(times: int) -> Work:
    model = torchvision.models.quantization.googlenet(quantize=True, **_GOOGLENET).eval()
    image = torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last)
    traced = torch.jit.freeze(torch.jit.trace(model, image))
    return repeated(torch.no_grad()(lambda: traced(image)), times)


def augmented_input(folder: str) -> Work:
    steps = [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.5, 0.5, 0.5),
        v2.PILToTensor(),
    ]
    loader = _loader(f"{folder}/train", v2.Compose(steps), shuffle=True, persistent_workers=True)
    return lambda: sum(len(labels) for _, labels in loader)


def _timm_vgg16(precision: str) -> tuple[torch.nn.Module, dict]:
    """The model, and the arguments that convert its input to match."""
    import timm

    form = {"dtype": getattr(torch, precision), "memory_format": torch.channels_last}
    return timm.create_model("vgg16.tv_in1k", pretrained=True).eval().to(**form), form


@torch.inference_mode()
def predict_folder(folder: str, precision: str) -> None:
    model, form = _timm_vgg16(precision)
    for images, _ in _loader(
        folder, v2.Compose([v2.Resize(256), v2.CenterCrop(224), *_NORMALIZED])
    ):
        print(model(images.to(**form)).softmax(1).topk(5).indices.tolist())


def predict_files(folder: str, precision: str) -> Work:
    model, form = _timm_vgg16(precision)
    transform = v2.Compose([v2.Resize(256), v2.CenterCrop(224), *_NORMALIZED])
    loader = _loader(folder, transform, persistent_workers=True)
    return torch.inference_mode()(lambda: sum(len(model(x.to(**form))) for x, _ in loader))


def dense(files: list[str], precision: str) -> Work:
    """timm's VGG holds its hidden dense layers as convolutions, so it takes any size."""
    (model, form), transform = _timm_vgg16(precision), v2.Compose([v2.Resize(256), *_NORMALIZED])

    @torch.inference_mode()
    def predict() -> None:
        for file in files:
            image = transform(Image.open(file).convert("RGB"))
            model(torch.stack([image, image.flip(2)]).to(**form)).softmax(1).mean(0).topk(5)

    return repeated(predict, 1, len(files))


def dinov2_probe(folder: str, precision: str) -> None:
    """Prints val/'s top-1 for a ridge classifier on DINOv2-small's class token and mean patch."""
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoModel

    dtype = getattr(torch, precision)
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval().to(dtype)
    transform = v2.Compose([v2.Resize((224, 224)), *_NORMALIZED])

    @torch.inference_mode()
    def embedded(split: str) -> tuple[torch.Tensor, list[int]]:
        loader = _loader(f"{folder}/{split}", transform)
        batches = (model(x.to(dtype)).last_hidden_state.float() for x, _ in loader)
        rows = [torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) for tokens in batches]
        return torch.cat(rows), loader.dataset.targets

    penalties = [10 ** (half / 2) for half in range(11)]
    probe = make_pipeline(StandardScaler(), RidgeClassifierCV(penalties)).fit(*embedded("train"))
    print(f"Top-1: {probe.score(*embedded('val'))}")
