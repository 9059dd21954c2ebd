"""The run folder, what a model learned from, and earlier formats."""
