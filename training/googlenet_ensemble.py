"""The GoogLeNet paper's entry: seven models, one of them wider, with 1, 10 and 144 crops.

The paper says only that the models differed in sampling and image order, and gives no width.
"""

from experiment import parse, print_errors

import keras_convnets as kc

# The smallest patch, as a share of the image, and the width.
MEMBERS = [(0.08, 1), (0.08, 1), (0.08, 1), (0.16, 1), (0.16, 1), (0.32, 1), (0.08, 1.25)]


def main(arguments: list[str] | None = None) -> None:
    options = parse(__doc__, arguments)
    runs = [options.output / f"googlenet-{number + 1}" for number in range(len(MEMBERS))]
    for seed, (run, (min_area, width)) in enumerate(zip(runs, MEMBERS, strict=True)):
        own = {
            "seed": seed,
            "min_area": min_area,
            "width": width * float(options.settings.get("width", 1)),
        }
        kc.train(options.data, run, recipe="googlenet-paper", **{**options.settings, **own})
    print_errors(runs, options.data, ["center", "10-crop", "144-crop"])


if __name__ == "__main__":
    main()
