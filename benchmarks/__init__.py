"""keras_convnets timed beside its peers. Run `python -m benchmarks --help`."""
