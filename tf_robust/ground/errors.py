"""The error for mistakes that a user can put right."""


class InputError(ValueError):
    """Bad data, settings or files. The message names the cause and, where it can, the remedy.

    Commands print it without a traceback and exit with status 2.
    """
