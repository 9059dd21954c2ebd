"""The entry point: it turns a user's mistake into a short message and an exit status."""

import io
import os
import signal
import sys

from cyclopts import CycloptsError

from keras_convnets.core.console import printable
from keras_convnets.core.errors import UserError
from keras_convnets_cli.commands import app
from keras_convnets_cli.labelling import label
from keras_convnets_cli.serving import serve

app.command(label, sort_key=0.5)
app.command(serve, sort_key=6.5)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(
            arguments, result_action="return_value", print_error=False, exit_on_error=False
        )
        sys.stdout.flush()
    except CycloptsError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as in `predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (UserError, OSError) as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n", 1))), file=sys.stderr)
        status = 1
    sys.exit(status or 0)
