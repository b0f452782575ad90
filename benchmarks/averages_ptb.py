"""Are averaged and exported 16-bit weights as good as float32's? The runs are those of precision_ptb.py.

python benchmarks/averages_ptb.py DATA_FOLDER
"""

import argparse

import torch
from precision_ptb import STEPS, LanguageModel, adamw, perplexity, read_windows, train

DECAY = 0.995
AVERAGED, EXPORTED, IN_TORCH = "averaged with ema_decay", "exported to float32", "averaged with torch's AveragedModel"


def perplexities(dtype: torch.dtype, seed: int, training: torch.Tensor, validation: torch.Tensor) -> dict[str, float]:
    torch.manual_seed(seed)
    model, swa = LanguageModel().to(dtype), torch.optim.swa_utils
    optimizer = adamw(model, ema_decay=DECAY)
    torchs = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(DECAY))
    optimizer.register_step_post_hook(lambda *_: torchs.update_parameters(model))
    train(model, optimizer, training, STEPS)

    wide = LanguageModel()
    wide.load_state_dict(optimizer.float32_state_dict(model))
    with optimizer.averaged_weights():
        averaged = perplexity(model, validation)
    return {AVERAGED: averaged, EXPORTED: perplexity(wide, validation), IN_TORCH: perplexity(torchs, validation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="holds ptb.train.txt, ptb.valid.txt and ptb.test.txt")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    texts = read_windows(args.folder)
    wide, narrow = (
        [perplexities(dtype, seed, *texts) for seed in range(args.seeds)] for dtype in (torch.float32, torch.bfloat16)
    )
    print("| Weights | Validation perplexity in float32 | In bfloat16 | Difference, by seed |\n|---|---|---|---|")
    for name in (AVERAGED, EXPORTED, IN_TORCH):
        values = (", ".join(f"{run[name]:.2f}" for run in runs) for runs in (wide, narrow))
        gaps = ", ".join(f"{run[name] / base[name] - 1:+.2%}" for run, base in zip(narrow, wide, strict=True))
        print(f"| {name} | {' | '.join(values)} | {gaps} |")


if __name__ == "__main__":
    main()
