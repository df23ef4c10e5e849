"""The package's warnings."""


class GPMWarning(UserWarning):
    """The base of every warning from this package."""


class CapacityWarning(GPMWarning):
    """A layer has almost no free directions left to learn in."""


class CoverageWarning(GPMWarning):
    """The memory protects less, or holds more still, than was asked for."""


class PrivacyWarning(GPMWarning):
    """So few samples were seen that a basis spans nearly each of them."""
