"""Images and data sets: finding, decoding, checking and augmenting them."""
