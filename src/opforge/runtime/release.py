"""The version of opforge."""

__version__ = "0.2.0"
