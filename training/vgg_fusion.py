"""The VGG paper's best result: the jittered nets D and E, fused.

Given the output folder of vgg_stages.py, it reuses those runs.
"""

from experiment import parse, print_errors
from vgg_stages import train_stages


def main(arguments: list[str] | None = None) -> None:
    options = parse(__doc__, arguments)
    runs = [train_stages(net, options)[-1] for net in ("D", "E")]
    print_errors(runs, options.data, ["dense", "150-crop", "dense+150-crop"])


if __name__ == "__main__":
    main()
