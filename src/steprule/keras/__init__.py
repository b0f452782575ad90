"""The optimizers for Keras 3, under Keras's names and arguments. Import this before loading a model that uses one."""

from steprule.extras import needs_extra

with needs_extra("keras"):
    from keras.optimizers import schedules

from steprule.keras.classes import SGD, Adagrad, Adam, Adamax, AdamW, Nadam, Nadamax, RMSprop, from_rule

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "Nadamax", "RMSprop", "from_rule", "schedules"]
