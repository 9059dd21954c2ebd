"""Decoding, checking, resizing and augmenting images."""
