"""SavedModel, TFLite and ONNX: writing them and checking them."""
