"""A Keras task, in which a step is an epoch: steprule compare compare_keras.py:task --steps 10"""

import keras
import numpy as np
from sklearn.datasets import load_digits

pixels, labels = load_digits(return_X_y=True)
x, y, validation = pixels[:1400] / 16, labels[:1400], (pixels[1400:] / 16, labels[1400:])


def task(trial):
    keras.utils.set_random_seed(trial.seeds.weights)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(32, activation="relu"),
            keras.layers.Dropout(0.1, seed=trial.seeds.dropout),
            keras.layers.Dense(10),
        ]
    )
    trial.fingerprint(weights=model.get_weights())
    model.compile(trial.optimizer.keras(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    # `fit` would shuffle alike under every seed, and one lucky order can decide a study.
    shuffler = np.random.default_rng(trial.seeds.batches)
    for epoch in range(1, trial.steps + 1):
        order = shuffler.permutation(len(y))
        trial.fingerprint(batches=order)
        log = model.fit(x[order], y[order], batch_size=64, shuffle=False, validation_data=validation, verbose=0)
        trial.report(epoch, val_loss=log.history["val_loss"][-1])
