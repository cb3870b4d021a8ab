"""The versions of the package and of its stored format."""

__version__ = "0.9.0"
FORMAT_VERSION = 5  # of what is stored: uns["mnnlab"], and report directories
