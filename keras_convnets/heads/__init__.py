"""Fitting a classifier, its calibration, thresholds and novelty. Arrays in, arrays out."""
