"""Decoding, resizing and test protocols as TensorFlow operations, for TF Serving."""
