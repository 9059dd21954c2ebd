"""A run's history, for spreadsheets and for TensorBoard."""

from pathlib import Path

import tensorflow as tf

from keras_convnets.core.console import note
from keras_convnets.core.files import write_text
from keras_convnets.runs.checkpoint import History


def write_history(path: Path, history: History) -> None:
    rows = [list(history[0]), *(row.values() for row in history)]
    try:
        write_text(path, "".join(",".join(map(str, row)) + "\n" for row in rows))
    except PermissionError:  # Windows lets no one replace a file that is open in Excel
        note(f"{path} is open in another program, so it was not brought up to date.")


def log_to_tensorboard(folder: Path, row: dict[str, float]) -> None:
    # tf.summary.scalar would need the tensorboard package merely to write.
    metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})
    writer = tf.summary.create_file_writer(str(folder))
    with writer.as_default(step=int(row["epoch"])):
        for name in row.keys() - {"epoch"}:
            tf.summary.write(name, tf.constant(row[name], tf.float32), metadata=metadata)
    writer.close()
