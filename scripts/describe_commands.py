"""Writes the command reference and the Boutiques descriptor from the click commands. A test keeps them current."""

import json
from pathlib import Path

import click

import verdictmri
from verdictmri.cli.main import bids_app, main

ROOT = Path(__file__).parent.parent


def reference():
    parent = click.Context(main, info_name="verdictmri", terminal_width=110, **main.context_settings)
    parts = ["# Commands", "Made from the commands' own help by `make docs`."]
    for name, command in main.commands.items():
        context = click.Context(command, parent, name, **command.context_settings)
        parts += [
            "## The BIDS-app form" if command is bids_app else f"## `{name}`",
            f"```\n{command.get_help(context)}\n```",
        ]
    return "\n\n".join(parts) + "\n"


def described(parameter):
    entry = {"id": parameter.name, "name": parameter.name.replace("_", " "), "value-key": f"[{parameter.name.upper()}]"}
    entry["type"] = "File" if isinstance(parameter.type, click.Path) and parameter.name != "out" else "String"
    if isinstance(parameter.type, click.types.IntParamType | click.types.FloatParamType):
        entry |= {"type": "Number", "integer": isinstance(parameter.type, click.types.IntParamType)}
    if isinstance(parameter.type, click.Choice):
        entry["value-choices"] = list(parameter.type.choices)
    if isinstance(parameter, click.Option):
        entry |= {"description": parameter.help, "optional": True, "command-line-flag": parameter.opts[0]}
        entry |= {"type": "Flag"} if parameter.is_flag else {}
        entry |= {"list": True, "list-separator": f" {parameter.opts[0]} "} if parameter.multiple else {}
    return entry


def descriptor():
    inputs = [described(parameter) for parameter in bids_app.params]
    content = {
        "name": "verdictmri",
        "description": main.help,
        "tool-version": verdictmri.__version__,
        "schema-version": "0.5",
        "command-line": " ".join(["verdictmri", *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [{"id": "derivatives", "name": "maps, reports and tables", "path-template": "[OUT]"}],
        "tags": {"domain": ["mri", "diffusion"], "bids": True},
    }
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


FILES = {"docs/commands.md": reference, "boutiques.json": descriptor}

if __name__ == "__main__":
    for name, make in FILES.items():
        (ROOT / name).write_text(make(), encoding="utf-8")
