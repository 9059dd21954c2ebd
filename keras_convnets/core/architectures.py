"""What each network is made of: the papers' tables, and one record for each network."""

from dataclasses import dataclass, replace
from itertools import pairwise

OUTPUT_LAYER = "predictions"
# The layers of the head on every stage.
STAGE_HEAD_PREFIX = "stages_"

# 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5, pool projection: the GoogLeNet paper's table 1.
INCEPTION_BLOCKS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
GOOGLENET_NAMES = {"paper": "googlenet", "bn": "googlenet-bn"}
LAST_BLOCK = "5b"
# Each block that GoogLeNet may end with, and the earlier ones whose covariance is then pooled.
GOOGLENET_ENDS = {
    LAST_BLOCK: ("3b", "4c", "4e", "5a"),
    "4e": ("3b", "4c"),
    "4c": ("3b", "4b"),
    "4a": ("3a", "3b"),
}

VGG_WIDTHS = (64, 128, 256, 512, 512)
# The kernel sizes in each block: the VGG paper's table 1.
VGG_CONFIGS = {
    "A": ((3,), (3,), (3, 3), (3, 3), (3, 3)),
    "A-LRN": ((3,), (3,), (3, 3), (3, 3), (3, 3)),
    "B": ((3, 3), (3, 3), (3, 3), (3, 3), (3, 3)),
    "C": ((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1)),
    "D": ((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)),
    "E": ((3, 3), (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3)),
}
VGG_NAMES = {
    "A": "vgg11",
    "A-LRN": "vgg11-lrn",
    "B": "vgg13",
    "C": "vgg16-c",
    "D": "vgg16",
    "E": "vgg19",
}

MIN_CHANNELS = 4  # however small the width


@dataclass(frozen=True)
class Stage:
    """The layers that work at one resolution."""

    input: str  # the layer that feeds the stage
    taps: tuple[str, ...]  # the layers that the head on every stage pools


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str  # "googlenet" or "vgg"
    options: dict[str, object]  # what makes the family's builder build this network
    # Each layer of the body that its weights depend on, with a convolution's kernel size.
    body: dict[str, int | None]
    widths: dict[str, int]  # some convolutions' channels at full width, to tell a file's by
    stages: tuple[Stage, ...]
    # The taps whose covariance is pooled too, each with the convolutions that read it next.
    covariances: dict[str, tuple[str, ...]]
    # Each head that the network takes, with its hidden layers. The first is the paper's.
    heads: dict[str, tuple[str, ...]]
    novelty_from: str  # the first of the taps by which an image is familiar or not
    covariance_rank: int = 96
    cut_from: str | None = None  # the whole network, if this is only its first blocks
    # With `texture`, this early tap's covariance takes the place of the last one's.
    texture_covariance: tuple[str, tuple[str, ...]] | None = None

    @property
    def taps(self) -> list[str]:
        return [tap for stage in self.stages for tap in stage.taps]

    def with_texture(self, texture: bool | None) -> Architecture:
        if not (texture and self.texture_covariance):
            return self
        kept = list(self.covariances.items())[:-1]
        return replace(self, covariances=dict([self.texture_covariance, *kept]))


def _body(
    kernels: dict[str, int | None], batch_norm: bool, lrn: list[str]
) -> dict[str, int | None]:
    norms = [f"{name}_bn" for name in kernels] if batch_norm else []
    return {**kernels, **dict.fromkeys(norms + lrn)}


def googlenet_name(variant: str, last_block: str) -> str:
    return GOOGLENET_NAMES[variant] + ("" if last_block == LAST_BLOCK else f"-{last_block}")


def _googlenet(variant: str, last_block: str) -> Architecture:
    batch_norm = variant == "bn"
    kept = {block: filters for block, filters in INCEPTION_BLOCKS.items() if block <= last_block}
    following = dict(pairwise(kept))
    sizes = {
        "1x1": 1,
        "3x3_reduce": 1,
        "3x3": 3,
        "5x5_reduce": 1,
        "5x5": 3 if batch_norm else 5,
        "pool_proj": 1,
    }
    readers = [branch for branch, size in sizes.items() if size == 1]
    kernels: dict[str, int | None] = {"conv1": None, "conv2_reduce": 1, "conv2": 3}
    for block in kept:
        kernels |= {f"inception_{block}_{branch}": size for branch, size in sizes.items()}

    def blocks(stage: str) -> tuple[str, ...]:
        return tuple(f"inception_{block}" for block in kept if block[0] == stage)

    stages = (
        Stage("preprocessing", ("conv2_reduce_relu" if batch_norm else "conv2_reduce",)),
        Stage("pool2", ("pool2", *blocks("3"))),
        Stage("pool3", blocks("4")),
        Stage("pool4", blocks("5")),
    )
    network = Architecture(
        googlenet_name(variant, last_block),
        "googlenet",
        {"variant": variant, "last_block": last_block},
        _body(kernels, batch_norm, [] if batch_norm else ["lrn1", "lrn2"]),
        widths={
            f"inception_{block}_{branch}": channels
            for block, filters in kept.items()
            for branch, channels in zip(sizes, filters, strict=True)
        },
        stages=tuple(stage for stage in stages if stage.taps),
        covariances={
            f"inception_{block}": tuple(f"inception_{following[block]}_{x}" for x in readers)
            for block in GOOGLENET_ENDS[last_block]
        },
        heads={"pooled": (), "stages": ()},
        novelty_from="inception_5a",
    )
    if last_block == LAST_BLOCK:
        texture = "pool2", tuple(f"inception_3a_{branch}" for branch in readers)
        return replace(network, texture_covariance=texture)
    # A network is cut to be small, so its head must be small too.
    return replace(
        network,
        novelty_from=f"inception_{last_block}",
        covariance_rank=64,
        cut_from=GOOGLENET_NAMES[variant],
    )


def _vgg(config: str, batch_norm: bool) -> Architecture:
    blocks = {
        number: {f"block{number}_conv{index}": size for index, size in enumerate(sizes, 1)}
        for number, sizes in enumerate(VGG_CONFIGS[config], 1)
    }
    kernels: dict[str, int | None] = {k: v for block in blocks.values() for k, v in block.items()}

    def activations(number: int) -> tuple[str, ...]:
        return tuple(f"{name}_relu" if batch_norm else name for name in blocks[number])

    return Architecture(
        VGG_NAMES[config] + ("-bn" if batch_norm else ""),
        "vgg",
        {"config": config, "batch_norm": batch_norm},
        _body(kernels, batch_norm, ["block1_lrn"] if config == "A-LRN" else []),
        widths={f"block{number}_conv1": VGG_WIDTHS[number - 1] for number in blocks},
        stages=(
            Stage("preprocessing", ()),
            Stage("block1_pool", ("block1_pool",)),
            Stage("block2_pool", ("block2_pool",)),
            Stage("block3_pool", ("block3_pool", *activations(4))),
            Stage("block4_pool", activations(5)),
        ),
        covariances={
            "block3_pool": ("block4_conv1",),
            activations(4)[-1]: ("block5_conv1",),
            activations(5)[-2]: (list(blocks[5])[-1],),
        },
        heads={"dense": ("fc1", "fc2"), "fc1": ("fc1",), "pooled": (), "stages": ()},
        novelty_from=activations(5)[0],
    )


ARCHITECTURES = {
    network.name: network
    for network in (
        *(_googlenet(variant, end) for variant in GOOGLENET_NAMES for end in GOOGLENET_ENDS),
        *(_vgg(config, batch_norm) for config in VGG_CONFIGS for batch_norm in (False, True)),
    )
}
