"""Trains a Keras model on MNIST and saves it. Run it again, and it resumes from the saved file.

    KERAS_BACKEND=torch python examples/keras_mnist.py nadam

It needs the `keras` and `compare` extras, and any Keras backend.
"""

import argparse
from pathlib import Path

import keras

from steprule.compare.datasets import mnist
from steprule.keras import Nadam, RMSprop

OPTIMIZERS = {"rmsprop": lambda: RMSprop(lr=0.001, rho=0.9), "nadam": Nadam}


def new_model(optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input((28, 28)), *layers, keras.layers.Dense(10, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("optimizer", choices=OPTIMIZERS)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--data", help="a folder with MNIST's four files (default: download them)")
    parser.add_argument("--model", type=Path, help="the file to save to and resume from (default: OPTIMIZER.keras)")
    arguments = parser.parse_args()

    path, digits = arguments.model or Path(f"{arguments.optimizer}.keras"), mnist(arguments.data)
    model = keras.models.load_model(path) if path.exists() else new_model(OPTIMIZERS[arguments.optimizer]())
    first = int(model.optimizer.iterations.numpy())
    # In a fixed order, a resumed run repeats an unbroken one exactly.
    model.fit(*digits.train, batch_size=128, epochs=arguments.epochs, shuffle=False, verbose=0)
    model.save(path)
    loss, accuracy = model.evaluate(*digits.test, batch_size=1000, verbose=0)
    print(f"updates {first} to {model.optimizer.iterations.numpy()}: test loss {loss:.6f}, accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
