"""The error of a command."""


class CommandError(Exception):
    """The command cannot do what was asked; the message says why."""
