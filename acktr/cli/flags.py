"""How the commands read their flags, report a wrong one, and lay out their help."""

import argparse
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from acktr.config.values import parse_value
from acktr.errors import InputError, suggestion

Subcommands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    """Raises `InputError` where argparse would print its usage and exit."""

    def __init__(self, **options: Any) -> None:
        # Without abbreviations, a new flag cannot break a shortened one.
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **options)

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        """Refuses the unknown ones here, where it is known which command's flags to suggest."""
        parsed, unknown = super().parse_known_args(*arguments, **options)
        if unknown:
            known = [flag for action in self._actions for flag in action.option_strings]
            flags = dict.fromkeys(word.partition("=")[0] for word in unknown if word.startswith("--"))
            hint = "".join(suggestion(flag, known) for flag in flags)
            self.error(f"unrecognized arguments: {' '.join(unknown)}", hint)
        return parsed, unknown

    def error(self, message: str, hint: str = "") -> NoReturn:
        raise InputError(f"{message}.{hint or f' See {self.prog} --help.'}")


def add_command(
    commands: Subcommands, name: str, run: Callable[..., None], summary: str, operands: str, epilog: str
) -> Parser:
    """`run` gets the command's flags as keywords."""
    usage = f"acktr {name} {operands} [options]"
    parser = commands.add_parser(name, help=summary, description=summary, usage=usage, epilog=epilog)
    parser.set_defaults(command=run)
    return parser


class KeysAndValues(argparse.Action):
    """Gathers the KEY=VALUE words of every use of a flag into one dictionary."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | dict(values))


class _Formatter(argparse.HelpFormatter):
    """Keeps a text's own line breaks and indents, and never breaks a flag at a hyphen."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=26)

    def _split_lines(self, text: str, width: int) -> list[str]:
        wrapper = textwrap.TextWrapper(width, break_on_hyphens=False, break_long_words=False)
        return [line for paragraph in text.splitlines() for line in wrapper.wrap(paragraph) or [""]]

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return textwrap.indent("\n".join(self._split_lines(text, width - len(indent))), indent)


# argparse shows the names of these functions in its errors.
def number(text: str) -> float:
    """An integer stays exact, and 1e6 is accepted."""
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def count(text: str) -> int:
    if (value := number(text)) % 1:
        raise ValueError
    return int(value)


def assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip().isidentifier()):
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text}")
    return key.strip(), parse_value(value)
