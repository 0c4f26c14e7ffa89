"""`numbarope diagnose`: name the convention that makes one saved array from another."""

from typing import Annotated

import typer
from rich.text import Text

from numbarope_cli import options
from numbarope_cli.output import MISMATCH, console, one_line, print_json

_ARRAY = "The code's input, in a .npy, .npz or .safetensors file. FILE:NAME picks one of several."
_COLOURS = {"match": "green", "inconclusive": "yellow", "unknown": "red"}


def diagnose(
    input_file: Annotated[str, typer.Argument(metavar="INPUT", help=_ARRAY)],
    output_file: Annotated[str, typer.Argument(metavar="OUTPUT", help="Its output, likewise.")],
    op: Annotated[
        str | None,
        typer.Option(
            "--op", metavar="OP", help="rope, rms_norm or rms_norm_rope. Default: try each."
        ),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(metavar="L", help="The input's axes, such as bshd. Default: try each."),
    ] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="FILE", help="The norm's weight, as the model stores it.")
    ] = None,
    positions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The tokens' positions: (S,), (B, S) or (axes, B, S)."),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A config.json or its folder, to compare the finding with."
        ),
    ] = None,
    layer_type: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="The layer's type, where the config has several."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find out which RoPE or RMSNorm some code computed, from its saved input and output.

    The exit status is 0 if one convention explains the output and agrees with any --config, and 1
    otherwise.
    """
    from numbarope import _diagnose

    found = _diagnose.diagnose(
        _diagnose.read_array(input_file),
        _diagnose.read_array(output_file),
        op=op,
        layout=layout,
        weight=None if weight is None else _diagnose.read_array(weight),
        positions=None if positions is None else _diagnose.read_array(positions),
        config=config,
        layer_type=layer_type,
    )
    if as_json:
        print_json(found.to_dict())
    else:
        _show(str(found), "red" if found.differences else _COLOURS[found.verdict])
    if found.verdict != "match" or found.differences:
        raise typer.Exit(MISMATCH)


def _show(report: str, colour: str) -> None:
    """Lines are left unwrapped, so that the call can be copied."""
    terminal = console()
    for number, line in enumerate(report.split("\n")):
        if line.startswith(" "):
            text = Text(f"  {one_line(line)}")
        else:
            text = Text(line, style="bold" if number else f"bold {colour}")
        terminal.print(text, soft_wrap=True)
