"""The one error that is the user's to fix."""


class InputError(ValueError):
    """A setting, model or folder cannot be used. Commands print the message without a traceback."""
