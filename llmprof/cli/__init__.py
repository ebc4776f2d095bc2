"""The command line. Each command imports its work only when it runs, to keep start-up short."""

import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer

from llmprof.cli import analyze, capture, demo, diff, doctor, engine, expect, explain, run, tune, view
from llmprof.errors import LlmprofError
from llmprof.units import printable
from llmprof.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"llmprof {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Profile LLM inference on one GPU or many, and explain the trace."""
    # Clean up on SIGTERM as on Ctrl-C. An engine's rank must end at once, even inside a collective.
    if context.invoked_subcommand != "engine" and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))


app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
app.command("capture")(capture.capture)
app.command("analyze")(analyze.analyze)
app.command("diff")(diff.diff)
app.command("tune")(tune.tune)
app.command("explain")(explain.explain)
app.command("expect")(expect.expect)
app.command("view")(view.view)
app.command("doctor")(doctor.doctor)
app.command("demo")(demo.demo)
app.add_typer(engine.app, name="engine")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # µ on a terminal that has only ASCII
    is_analysis = sys.argv[1:2] == ["analyze"]
    if is_analysis:
        gc.disable()  # it makes no cycles, and the imports alone would set off the collector many times
    try:
        app(prog_name="llmprof")
    except SystemExit as ending:
        if ending.code == 0 and is_analysis:
            # It leaves nothing open, and taking pandas apart lasts a tenth of a second.
            os._exit(0)
        raise
    except LlmprofError as error:
        print("llmprof: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
