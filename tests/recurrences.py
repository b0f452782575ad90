"""Each convention's recurrence in plain float64, written apart from the library so that it cannot share its bugs."""

import math

import numpy as np

ALL = ("torch", "keras", "optax", "keras_legacy", "tf1", "textbook")
EXISTS = {
    "SGD": ALL,
    "Adagrad": ALL,
    "RMSprop": ALL,
    "Adam": ALL,
    "AdamW": ("torch", "keras", "optax", "textbook"),
    "Adamax": ("torch", "keras", "optax", "keras_legacy", "textbook"),
    "NAdam": ("torch", "keras", "optax", "keras_legacy", "tf1"),
    "NAdamax": ("torch", "keras", "optax", "keras_legacy"),
    "Lamb": ("torch", "keras", "optax"),
    "RAdam": ("torch", "optax"),
    "Adadelta": ("torch", "keras", "optax"),
    "ASGD": ("torch",),
    "Rprop": ("torch", "optax"),
    "SparseAdam": ("torch",),
    "Adafactor": ("torch", "keras"),
    "Lion": ("torch", "keras", "optax"),
    "Ftrl": ("torch", "keras"),
    "ScheduleFreeAdamW": ("torch", "keras", "optax"),
    "Muon": ("torch", "keras", "optax"),
}


def with_eps(name, eps=1e-4):
    """The setting that gives this optimizer such an ε, if it has one."""
    if name in ("SGD", "ASGD", "Rprop", "Lion", "Ftrl"):
        return {}
    return {"eps": (eps, 1e-3) if name == "Adafactor" else eps}


class Recurrence:
    """One parameter's run. Settings take torch's names, and `eps` must be given where it matters."""

    def __init__(self, name, p, convention="torch", **settings):
        self.name, self.convention, self.settings = name, convention, settings
        self.p, self.t, self.P = np.array(p, np.float64), 0, 1.0
        self.m = self.w = self.b = 0.0
        first = {"Adagrad": 0.1 * (convention != "torch"), "RMSprop": 1.0 * (convention == "tf1")}.get(name, 0.0)
        self.v = settings.get("initial_accumulator_value", first)

    def step(self, g, lr=None):
        get = self.settings.get
        lr = get("lr") if lr is None else lr
        g = np.array(g, np.float64)
        if get("max_grad_value"):
            g = np.clip(g, -get("max_grad_value"), get("max_grad_value"))
        g = -g if get("maximize") else g
        if self.name in ("Adafactor", "Ftrl", "ScheduleFreeAdamW"):
            self.t += 1
            self.p = getattr(self, self.name.lower())(g, lr, get("weight_decay", 0))
            return self.p
        if self.name == "Lamb":
            self.t += 1
            return self.lamb(g, lr, get("eps", 1e-7 if self.convention == "keras" else 1e-6))
        usual_decay = {"torch": 1e-2, "optax": 1e-4}.get(self.convention, 4e-3) if self.name == "AdamW" else 0
        if self.name == "Muon":
            usual_decay = {"torch": 0.1, "keras": 4e-3, "optax": 0}[self.convention]
        decay = get("weight_decay", 1e-3 if (self.name, self.convention) == ("Lion", "optax") else usual_decay)
        decoupled = self.name in ("AdamW", "Lion", "Muon") or self.convention in ("keras", "optax", "textbook")
        if get("decoupled_weight_decay", decoupled and (self.name, self.convention) != ("Adadelta", "optax")):
            self.p = self.p * (1 - lr * decay)
        else:
            g = g + decay * self.p
        self.t += 1
        self.p = self.p - getattr(self, self.name.lower().removesuffix("w"))(g, lr, get("eps", 1e-8))
        return self.p

    def sgd(self, g, lr, eps):
        mu, nesterov = self.settings.get("momentum", 0), self.settings.get("nesterov")
        if not mu:
            return lr * g
        damped = g if self.t == 1 else (1 - self.settings.get("dampening", 0)) * g
        if self.convention in ("torch", "optax", "tf1"):
            self.b = mu * self.b + damped
            return lr * (g + mu * self.b) if nesterov else lr * self.b
        self.b = mu * self.b - lr * damped
        return lr * g - mu * self.b if nesterov else -self.b

    def adagrad(self, g, lr, eps):
        self.v = self.v + g**2
        lr = lr / (1 + (self.t - 1) * self.settings.get("lr_decay", 0))
        outside = self.convention in ("torch", "keras_legacy")
        return lr * g / (np.sqrt(self.v) + eps if outside else np.sqrt(self.v + eps))

    def rmsprop(self, g, lr, eps):
        rho = self.settings.get("alpha", 0.99 if self.convention == "torch" else 0.9)
        mu = self.settings.get("momentum", 0)
        q = self.v = rho * self.v + (1 - rho) * g**2
        if self.settings.get("centered"):
            self.m = rho * self.m + (1 - rho) * g
            q = self.v - self.m**2
        outside = self.convention == "torch" or (self.convention == "keras_legacy" and not mu)
        u = g / (np.sqrt(q) + eps if outside else np.sqrt(q + eps))
        if self.convention == "torch":
            self.b = mu * self.b + u
            return lr * self.b
        self.b = mu * self.b + lr * u
        return self.b

    def _moments(self, g):
        beta1, beta2 = self.settings.get("betas", (0.9, 0.999))
        self.m = beta1 * self.m + (1 - beta1) * g
        return beta1, beta2, 1 - beta1**self.t, 1 - beta2**self.t

    def adam(self, g, lr, eps):
        _, beta2, B1, B2 = self._moments(g)
        v = self.v = beta2 * self.v + (1 - beta2) * g**2
        if self.settings.get("amsgrad"):
            self.w = np.maximum(self.w, v / B2 if self.convention == "optax" else v)
            v = self.w * B2 if self.convention == "optax" else self.w
        if self.convention in ("torch", "optax"):
            return lr * (self.m / B1) / (np.sqrt(v / B2) + eps)
        if self.convention == "textbook":
            return lr * (self.m / B1) / np.sqrt(v / B2 + eps)
        return lr * np.sqrt(B2) / B1 * self.m / (np.sqrt(v) + eps)

    def _max_norm(self, g, beta2, eps):
        if self.convention in ("torch", "optax"):
            self.v = np.maximum(beta2 * self.v, np.abs(g) + eps)
            return self.v
        self.v = np.maximum(beta2 * self.v, np.abs(g))
        return self.v + eps

    def adamax(self, g, lr, eps):
        _, beta2, B1, _ = self._moments(g)
        return lr / B1 * self.m / self._max_norm(g, beta2, eps)

    def _look_ahead(self, g):
        beta1, beta2, B1, B2 = self._moments(g)
        if self.convention == "optax":
            A, C = beta1 / (1 - beta1 ** (self.t + 1)), (1 - beta1) / B1
        elif self.convention == "tf1":
            A, C = beta1 / B1, (1 - beta1) / B1
        else:
            psi = self.settings.get("momentum_decay", 1.0 if self.convention == "keras" else 0.004)
            mu = beta1 * (1 - 0.5 * 0.96 ** (psi * self.t))
            following = beta1 * (1 - 0.5 * 0.96 ** (psi * (self.t + 1)))
            self.P *= mu
            A, C = following / (1 - self.P * following), (1 - mu) / (1 - self.P)
        return A * self.m + C * g, beta2, B2

    def nadam(self, g, lr, eps):
        numerator, beta2, B2 = self._look_ahead(g)
        self.v = beta2 * self.v + (1 - beta2) * g**2
        if self.convention == "tf1":
            return lr * numerator * np.sqrt(B2) / (np.sqrt(self.v) + eps)
        return lr * numerator / (np.sqrt(self.v / B2) + eps)

    def nadamax(self, g, lr, eps):
        numerator, beta2, _ = self._look_ahead(g)
        return lr * numerator / self._max_norm(g, beta2, eps)

    def lamb(self, g, lr, eps):
        get = self.settings.get
        decay = get("weight_decay", 0.01 if self.convention == "torch" else 0)
        beta1, beta2 = get("betas", (0.9, 0.999))
        self.m = beta1 * self.m + ((1 - beta1) if get("grad_averaging", True) else 1) * g
        self.v = beta2 * self.v + (1 - beta2) * g**2
        B1, B2 = (1 - beta1**self.t, 1 - beta2**self.t) if get("bias_correction", True) else (1, 1)
        u = self.m / B1 / (np.sqrt(self.v / B2) + eps)
        if get("decoupled_weight_decay", self.convention == "keras"):
            self.p = self.p * (1 - lr * decay)
        else:
            u = u + decay * self.p
        sizes = np.linalg.norm(self.p), np.linalg.norm(u)
        trust = sizes[0] / sizes[1] if all(sizes) and (decay or get("always_adapt", self.convention != "torch")) else 1
        self.p = self.p - lr * (min(trust, 1) if get("trust_clip") else trust) * u
        return self.p

    def radam(self, g, lr, eps):
        _, beta2, B1, B2 = self._moments(g)
        self.v = beta2 * self.v + (1 - beta2) * g**2
        top = 2 / (1 - beta2) - 1
        rho = top - 2 * self.t * beta2**self.t / B2
        if rho <= 5:
            return lr * self.m / B1
        r = np.sqrt((rho - 4) / (top - 4) * (rho - 2) / (top - 2) * top / rho)
        return (
            lr * r * self.m / B1 / (np.sqrt(self.v / B2) + (eps / np.sqrt(B2) if self.convention == "torch" else eps))
        )

    def adadelta(self, g, lr, eps):
        rho = self.settings.get("rho", 0.95 if self.convention == "keras" else 0.9)
        self.v = rho * self.v + (1 - rho) * g**2
        delta = np.sqrt(self.w + eps) / np.sqrt(self.v + eps) * g
        self.w = rho * self.w + (1 - rho) * delta**2
        return lr * delta

    def asgd(self, g, lr, eps):
        lambd, rate = self.settings.get("lambd", 1e-4), lr if self.t == 1 else self.b
        self.b = lr / (1 + lambd * lr * self.t) ** self.settings.get("alpha", 0.75)
        return rate * (g + lambd * self.p)

    def rprop(self, g, lr, eps):
        down, up = self.settings.get("etas", (0.5, 1.2))
        factor = np.select([g * self.m > 0, g * self.m < 0], [up, down], 1)
        self.b = np.clip((lr if self.t == 1 else self.b) * factor, *self.settings.get("step_sizes", (1e-6, 50)))
        self.m = g * (factor >= 1)
        return self.b * np.sign(self.m)

    def sparseadam(self, g, lr, eps):
        _, beta2, B1, B2 = self._moments(g)
        self.v = beta2 * self.v + (1 - beta2) * g**2
        return lr * np.sqrt(B2) / B1 * self.m / (np.sqrt(self.v) + eps)

    def lion(self, g, lr, eps):
        beta1, beta2 = self.settings.get("betas", (0.9, 0.99))
        blend, self.m = beta1 * self.m + (1 - beta1) * g, beta2 * self.m + (1 - beta2) * g
        return lr * np.sign(blend)

    def muon(self, g, lr, eps):
        get, (rows, columns) = self.settings.get, g.shape
        mu, nesterov = get("momentum", 0.95), get("nesterov", True)
        share = 1 if self.convention == "keras" else 1 - mu
        self.b = mu * self.b + share * g
        b = self.b
        if self.convention == "optax":
            b, g = b / (1 - mu ** (self.t + nesterov)), g / (1 - mu**self.t)
        u = mu * b + share * g if nesterov else b
        size = max(np.linalg.norm(u), get("eps", 1e-7)) if self.convention == "torch" else np.linalg.norm(u) + eps
        gain = max(1, rows / columns if self.convention == "torch" else columns / rows) ** 0.5
        if self.convention == "keras" or get("adjust_lr_fn") == "match_rms_adamw":
            gain = 0.2 * max(rows, columns) ** 0.5
        return lr * gain * orthogonalized(u / size, get("ns_steps", 5))

    def adafactor(self, g, lr, decay):
        get, in_keras = self.settings.get, self.convention == "keras"
        (eps1, eps2), new = get("eps"), self.t ** get("beta2_decay", -0.8)
        squares, decayed = g**2 + eps1 * in_keras, self.p * (1 - lr * decay)
        if g.ndim < 2:
            v = self.v = (1 - new) * self.v + new * squares
        else:
            self.m = (1 - new) * self.m + new * squares.mean(-1, keepdims=True)
            self.w = (1 - new) * self.w + new * squares.mean(-2, keepdims=True)
            v = self.m @ self.w / np.maximum(self.m.mean(-2, keepdims=True), 0 if in_keras else eps1)
        u = g / np.sqrt(v if in_keras else np.maximum(v, eps1**2))
        size = max(eps2, np.sqrt(np.mean((decayed if in_keras else self.p) ** 2)))
        return decayed - size * min(lr, self.t**-0.5) * u / max(1, np.sqrt(np.mean(u**2)) / get("d", 1))

    def ftrl(self, g, lr, decay):
        get, p = self.settings.get, self.p * (1 - lr * decay)
        l1, l2, pull = (get(f"{name}_regularization_strength", 0) for name in ("l1", "l2", "l2_shrinkage"))
        old = get("initial_accumulator_value", 0.1) if self.t == 1 else self.v
        self.v, power = old + g**2, -get("learning_rate_power", -0.5)
        self.m = self.m + g + 2 * pull * p - (self.v**power - old**power) / lr * p
        return -np.sign(self.m) * np.maximum(abs(self.m) - l1, 0) / ((self.v**power + get("beta", 0)) / lr + 2 * l2)

    def schedulefreeadamw(self, g, lr, decay):
        """The paper's three sequences: `z`, its average `x`, and the weight between them."""
        get, in_keras = self.settings.get, self.convention == "keras"
        (beta1, beta2), warmup = get("betas", (0.9, 0.999)), get("warmup_steps", 0)
        if self.t == 1:
            self.x = self.z = self.p
        self.v = beta2 * self.v + (1 - beta2) * g**2
        u = g / (np.sqrt(self.v / (1 - beta2**self.t)) + get("eps", 1e-8))
        if in_keras:
            self.x = self.x - lr * decay * self.p / beta1
        else:
            u = u + decay * self.p
        now, before = (lr * min(t / warmup, 1) if warmup else lr for t in (self.t, self.t - 1))
        self.z = self.z - (before if self.convention == "optax" else now) * u
        self.w = max(self.w, now)
        weight = 1 if in_keras else self.t ** get("r", 0) * self.w ** get("weight_lr_power", 2)
        self.b += weight
        self.x = self.x + weight / self.b * (self.z - self.x)
        return beta1 * self.x + (1 - beta1) * self.z


def orthogonalized(x, steps=5):
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


def shape_for(name, size):
    """Muon takes only matrices."""
    return (math.gcd(size, 4), size // math.gcd(size, 4)) if name == "Muon" else (size,)


def exactly(name):
    """Settings under which float32 arithmetic stays float32 on any hardware."""
    return {"allows_bfloat16": False} if name == "Muon" else {}


def rough_gradients(steps, size, seed=0):
    """Scales from 1e-5 to 3, and a tenth exactly zero."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(steps, size)) * np.geomspace(1e-5, 3, size) * (rng.random((steps, size)) > 0.1)


def falling_rate(step, first=1e-2):
    return first / (1 + step / 50)
