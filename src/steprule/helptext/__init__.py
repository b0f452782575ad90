"""Writes what `help()` shows for an optimizer, from its rule, its signature and one table of arguments."""

from steprule.helptext.front_ends import KERAS, NUMPY, OPTAX, TORCH, FrontEnd
from steprule.helptext.page import describe, document_class

__all__ = ["KERAS", "NUMPY", "OPTAX", "TORCH", "FrontEnd", "describe", "document_class"]
