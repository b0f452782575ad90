"""Two optimizers of your own, each with every kernel, storage format and front end."""

from steprule import Rule, Slot, sign, sqrt


def lion(g, h, m):
    beta1, beta2 = h.betas
    direction = sign(beta1 * m + (1 - beta1) * g)
    return h.lr * direction, beta2 * m + (1 - beta2) * g


LION = Rule(
    "Lion",
    lion,
    state={"m": Slot("exp_avg")},
    defaults={"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 1e-3, "decoupled_weight_decay": True},
)


def adabelief(g, h, t, m, s):
    beta1, beta2 = h.betas
    m = beta1 * m + (1 - beta1) * g
    s = beta2 * s + (1 - beta2) * (g - m) ** 2 + h.eps_root
    return h.lr * (m / (1 - beta1**t)) / (sqrt(s / (1 - beta2**t)) + h.eps), m, s


ADABELIEF = Rule(
    "AdaBelief",
    adabelief,
    state={"m": Slot("exp_avg", relative_to="s"), "s": Slot("exp_avg_var", "square")},
    defaults={"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-16, "eps_root": 1e-16},
)

if __name__ == "__main__":
    import numpy as np

    import steprule.numpy

    for rule in (LION, ADABELIEF):
        w = np.ones(1000, np.float32)
        optimizer = steprule.numpy.from_rule(rule)([w], lr=0.01)
        for _ in range(200):
            optimizer.step([2 * w])
        print(f"{rule.name}: the mean of w² fell from 1 to {np.mean(w**2):.1e}")
