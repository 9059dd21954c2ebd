"""Listing a data set's examples: from folders, tables, arrays, tf.data and TFDS."""
