import torch
from sklearn.datasets import load_digits


def task(trial):  # steprule compare compare_my_model.py:task --optimizers adam,nadam --margin 0.01
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(trial.seeds.weights)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)).double()
    optimizer = trial.optimizer.torch(model.parameters())
    for step, batch in trial.batches(1400, size=32):  # the other 397 images are for validation
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[batch] / 16), y[batch]).backward()
        optimizer.step()
        if trial.due(step):
            trial.report(step, val_loss=torch.nn.functional.cross_entropy(model(x[1400:] / 16), y[1400:]))
