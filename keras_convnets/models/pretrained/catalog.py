"""One record per published weight set."""

from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from keras_convnets.core.specs import Classes


class Prefix(NamedTuple):
    """A file's first bytes."""

    size: int
    digest: str


@dataclass(frozen=True)
class WeightSet:
    network: str
    publisher: str
    location: str  # a Hugging Face repository, or a URL
    filename: str
    licence: str
    top1: float  # as published: ImageNet, one centre crop
    digest: str | None = None  # "algorithm:hex"; the hex may be only its start
    revision: str | None = None
    body: Prefix | None = None  # where the convolutions come first, and can be fetched alone

    @property
    def name(self) -> str:
        return f"{self.network}.{self.publisher}"

    @property
    def on_hub(self) -> bool:
        return "://" not in self.location

    @property
    def url(self) -> str:
        if self.on_hub:
            revision = self.revision or "main"
            return f"https://huggingface.co/{self.location}/resolve/{revision}/{self.filename}"
        return f"{self.location}/{self.filename}"


def _timm(network: str, top1: float, **pins: Any) -> WeightSet:
    repository = f"timm/{network.replace('-', '_')}.tv_in1k"
    return WeightSet(network, "timm", repository, "model.safetensors", "BSD-3-Clause", top1, **pins)


def _oxford(network: str, top1: float, md5: str) -> WeightSet:
    folder = f"https://storage.googleapis.com/tensorflow/keras-applications/{network}"
    filename = f"{network}_weights_tf_dim_ordering_tf_kernels.h5"
    return WeightSet(network, "oxford", folder, filename, "CC BY 4.0", top1, f"md5:{md5}")


# A network's first set is what weights="imagenet" means.
WEIGHT_SETS = [
    _timm("vgg11", 69.02),
    _timm("vgg13", 69.93),
    _timm(
        "vgg16",
        71.59,
        digest="sha256:57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        body=Prefix(
            58_861_562, "sha256:d7d175e1efcf3c245e9f8f2dd2643071784a0867e18e7ace320ddc2836fae3ff"
        ),
    ),
    _timm("vgg19", 72.38),
    _timm("vgg11-bn", 70.37),
    _timm("vgg13-bn", 71.59),
    _timm("vgg16-bn", 73.36),
    _timm("vgg19-bn", 74.22),
    _oxford("vgg16", 71.27, "64373286793e3c8b2b4e3219cbf3544b"),
    _oxford("vgg19", 71.26, "cbe5617147190e668d6c5d5026f83318"),
    WeightSet(
        "googlenet",
        "bvlc",
        "onnxmodelzoo/googlenet-12",
        "googlenet-12.onnx",
        "BVLC: unrestricted use",
        67.78,
        "sha256:c99c507058eaf41de8723408fdda7db8325cb57f0a89f2ee07a716d6e963e14e",
    ),
    WeightSet(
        "googlenet-bn",
        "torchvision",
        "https://download.pytorch.org/models",
        "googlenet-1378be20.pth",
        "BSD-3-Clause",
        69.78,
        "sha256:1378be20",
    ),
]


# It labels unlabelled images, and is never part of a model. Its top-1 is of a linear probe.
TEACHER = WeightSet(
    "dinov2-small",
    "meta",
    "facebook/dinov2-small",
    "model.safetensors",
    "Apache-2.0",
    81.1,
    "sha256:ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
)


def find_weight_set(name: str) -> WeightSet | None:
    """Look up "vgg16.oxford", or "vgg16" for that network's default."""
    return next((record for record in WEIGHT_SETS if name in (record.name, record.network)), None)


@cache
def imagenet_classes() -> Classes:
    """ILSVRC 2012's synsets in output order, each labelled with its first WordNet lemma."""
    table = resources.files(__package__).joinpath("imagenet_classes.tsv").read_text("utf-8")
    return Classes.named(*zip(*(line.split("\t") for line in table.splitlines()), strict=True))
