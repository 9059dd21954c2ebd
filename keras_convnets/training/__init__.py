"""One training path, for `train`, `tune` and the demo."""
