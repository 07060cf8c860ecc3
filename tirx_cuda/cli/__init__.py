"""The `tirx-cuda` command."""

import sys

import typer

from ..errors import Error
from .bench import bench
from .doctor import doctor
from .gemm import gemm, profile
from .selftest import selftest
from .simulate import simulate
from .tune import tune

app = typer.Typer(help="Tensor-core GEMMs for Apache TVM.", no_args_is_help=True, add_completion=False)
app.command()(gemm)
app.command()(profile)
app.command()(tune)
app.command()(bench)
app.command()(selftest)
app.command(context_settings={"allow_interspersed_args": False})(simulate)
app.command()(doctor)


def main() -> None:
    try:
        app()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
