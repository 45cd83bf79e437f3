"""The errors that bad input or a lack of memory cause."""


class StrataError(Exception):
    """Base of them all. The message names the cause and the remedy."""


class ModelFileError(StrataError):
    """A model is missing, damaged or of a kind that is not supported."""


class ArgumentError(StrataError, ValueError):
    """An option, a prompt or a tensor is not acceptable."""


class DeviceError(StrataError):
    """A device is absent, or has too little memory."""


class NumericalError(StrataError):
    """The model produced NaN or infinity."""
