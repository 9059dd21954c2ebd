"""A frozen network's pooled features for each image, and their cache. No labels here."""
