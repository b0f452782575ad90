"""The trainer examples. test_examples.py runs this file in its own process, as trainers change global settings."""

import accelerate_loop
import huggingface_trainer
import lightning
import lightning_module
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins import MixedPrecision
from tiny_language_model import BATCH, SAVE_EVERY, STEPS, make_model, make_text
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer, TrainingArguments

import steprule.torch as optim

# The first steps overflow.
HUGE_SCALE = 2.0**20


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("example", "suffix"), [(huggingface_trainer, ""), (accelerate_loop, ""), (lightning_module, ".ckpt")]
)
def test_it_learns_and_resumes_bit_for_bit(example, suffix, tmp_path):
    unbroken, _ = example.train(tmp_path / "unbroken")
    halfway = f"checkpoint-{SAVE_EVERY}{suffix}"
    resumed, optimizer = example.train(tmp_path / "resumed", tmp_path / "unbroken" / halfway)
    assert not (tmp_path / "resumed" / halfway).exists(), "it started afresh"
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert {state["step"].item() for state in optimizer.state.values()} == {STEPS}
    assert "fused CPU kernel" in optimizer.explain()
    assert "array path" not in optimizer.explain()
    text = default_collate(make_text())
    assert resumed(**text).loss < 0.75 * make_model()(**text).loss


def test_muon_follows_trainers_schedule_and_resumes_bit_for_bit(tmp_path):
    def train(resume=None):
        model = make_model().bfloat16()
        settings = TrainingArguments(tmp_path, learning_rate=0.01, max_steps=STEPS, save_steps=SAVE_EVERY, use_cpu=True)
        optimizer = optim.Muon(optim.muon_groups(model, lr=0.01), lr=0.01, adjust_lr_fn="match_rms_adamw")
        Trainer(model, settings, train_dataset=make_text(), optimizers=(optimizer, None)).train(resume)
        assert [(group["initial_lr"], group["lr"]) for group in optimizer.param_groups] == [(0.01, 0)] * 2
        return model, optimizer.float32_state_dict(model)

    (model, unbroken), (_, resumed) = train(), train(tmp_path / f"checkpoint-{SAVE_EVERY}")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    text = default_collate(make_text())
    assert model(**text).loss < 0.75 * make_model()(**text).loss


def assert_alike_after_overflows(ours, theirs, steps):
    """Each is an optimizer. The moments show the scale and the clip, which an adaptive step hides from the weights."""
    found, expected = (optimizer.state_dict()["state"][0] for optimizer in (ours, theirs))
    assert 0 < found["step"] == expected["step"] < steps
    assert ours.skipped_steps == (steps - found["step"] if ours.defaults["fused"] else 0)
    assert (found["exp_avg"] - expected["exp_avg"]).norm() < 0.01 * expected["exp_avg"].norm()


def test_lightning_clips_under_a_grad_scaler(monkeypatch):
    optimizers = []
    for package in (optim, torch.optim):
        monkeypatch.setattr(lightning_module, "optim", package)
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", HUGE_SCALE))
        trainer = lightning.Trainer(
            accelerator="cpu", plugins=precision, gradient_clip_val=0.1, max_steps=8, barebones=True
        )
        trainer.fit(lightning_module.LanguageModel(), DataLoader(make_text(), BATCH))
        optimizers += trainer.optimizers
    assert_alike_after_overflows(*optimizers, steps=8)


@pytest.mark.parametrize(("max_grad_norm", "fused"), [(None, None), (0.1, None), (0.1, True)])
def test_accelerate_clips_under_a_grad_scaler(max_grad_norm, fused):
    def train(make_optimizer, clip_outside):
        accelerator = Accelerator(cpu=True, mixed_precision="fp16")
        # What mixed_precision="fp16" sets up on a GPU, and leaves out on a CPU.
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", HUGE_SCALE), True
        model = make_model()
        model, optimizer = accelerator.prepare(model, make_optimizer(model.parameters()))
        for batch in DataLoader(make_text(), BATCH):
            accelerator.backward(model(**batch).loss)
            if clip_outside:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.optimizer

    ours = train(
        lambda params: optim.NAdam(params, max_grad_norm=max_grad_norm, fused=fused), clip_outside=not max_grad_norm
    )
    assert_alike_after_overflows(ours, train(torch.optim.NAdam, clip_outside=True), steps=SAVE_EVERY)
