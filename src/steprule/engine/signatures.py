"""Pickles from version 0.1.0 look here for the function that rebuilds a `from_rule` optimizer."""

from steprule.constructors import blank_optimizer

_blank = blank_optimizer
