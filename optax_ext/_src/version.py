"""The version of the installed package."""

import importlib.metadata

try:
    __version__ = importlib.metadata.version("optax-ext")
except importlib.metadata.PackageNotFoundError:  # It runs straight from a checkout.
    __version__ = "0+unknown"
