"""`python -m jax_fa4 COMMAND`. A command is a module with its own `FLAGS` and a `run()`."""

from __future__ import annotations

import importlib
import sys

from absl import flags

_COMMANDS = {
    "info": "print versions, devices and the backend that `attention` takes here",
    "check": "run the conformance cases on this device, against float64",
    "bench": "time the kernels beside cuDNN, flash-attn-4 and fa4-jax",
    "report": "check with a time limit on each kernel, then bench, and write one file to send us",
}
_USAGE = "usage: python -m jax_fa4 COMMAND [--help] [FLAGS]\n\n" + "\n".join(
    f"  {name:6} {summary}" for name, summary in _COMMANDS.items()
)
_HELP = {"-h", "--help"}


class UsageError(Exception):
    """A mistake on the command line, which needs no traceback."""


def main(arguments: list[str]) -> int:
    """Runs a command. The status is 0 for success, 1 for a failure and 2 for a usage error."""
    name = arguments[0] if arguments else ""
    if name in _HELP:
        print(_USAGE)
        return 0
    if name not in _COMMANDS:
        print(f"unknown command {name!r}\n{_USAGE}" if name else _USAGE, file=sys.stderr)
        return 2
    command = importlib.import_module(f"{__name__}.{name}")
    if _HELP & set(arguments):
        print(f"python -m jax_fa4 {name}: {_COMMANDS[name]}")
        print(command.FLAGS.module_help(command.__name__).replace(f"{command.__name__}:", "flags:"))
        return 0
    try:
        command.FLAGS.unparse_flags()
        if extra := command.FLAGS(arguments)[1:]:
            raise UsageError(f"unexpected argument {extra[0]!r}")
        return command.run()
    except (flags.Error, UsageError) as error:
        print(f"python -m jax_fa4 {name}: {error}", file=sys.stderr)
        return 2
