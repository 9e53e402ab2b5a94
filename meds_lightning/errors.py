"""The errors that a user can put right. Each message names the cause and the remedy."""


class Refusal(ValueError):
    """Base of our errors. The command line prints one as a message, without a traceback."""


class SettingError(Refusal):
    """An argument is wrong, or contradicts another."""


class DataError(Refusal):
    """A file cannot be read without guessing."""


class MissingPathError(Refusal, FileNotFoundError):
    """A path that the user gave does not exist."""


class CacheError(Refusal, OSError):
    """The cache cannot be written, or cannot be trusted."""


class MismatchError(Refusal):
    """A checkpoint, or another rank, does not belong with these data and settings."""


class MissingExtraError(Refusal, ImportError):
    """A feature needs an optional dependency."""
