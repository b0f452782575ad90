"""The optimizers for Keras 3, under Keras's names and arguments. Import this before loading a model that uses one."""

from steprule.extras import needs_extra

with needs_extra("keras"):
    try:
        from keras.optimizers import schedules
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] == "keras":
            raise
        # The extra brings no backend, and Keras looks for TensorFlow unless told otherwise.
        raise ImportError(
            f"Keras's backend needs {error.name}. Install it, or set KERAS_BACKEND to torch, jax or tensorflow."
        ) from error

from steprule.keras.classes import SGD, Adagrad, Adam, Adamax, AdamW, Nadam, Nadamax, RMSprop, from_rule

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "Nadamax", "RMSprop", "from_rule", "schedules"]
