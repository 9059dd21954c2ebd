"""Scoring models on labelled images, and the report."""
