"""A package that ends its process when it is used, as one with the wrong CUDA library may."""

import os


def __getattr__(name):
    if name == "AdamW":
        os._exit(3)
    raise AttributeError(name)
