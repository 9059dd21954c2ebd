"""The custom layers. Their registered names and config keys are part of the saved format."""
