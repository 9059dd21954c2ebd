"""SavedModel, TFLite and ONNX: writing them, checking them and loading them back."""
