"""The figures of docs/attacks.md: `python -m benchmarks.attacks fashion|features|gradient`."""

import argparse
from pathlib import Path

import torch
from torch import nn

import secure_fcil
from benchmarks.accuracy import EXAMPLES
from secure_fcil.config_file import load_config
from secure_fcil.data.sources import load_data
from secure_fcil.reporting.formats import figure, interval, percent


def fashion(out: Path) -> None:
    """64-value codes of an MLP autoencoder. The victims are 500 test images, without labels."""
    dataset = load_data(load_config(EXAMPLES / "fashion.toml").data, seed=0)
    images, victims = dataset.train.read()[0], dataset.test.read()[0][:500]
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.GELU(), nn.Linear(256, 64))
    decoder = nn.Sequential(
        nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 784), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28))
    )
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    for _ in range(10):
        for rows in torch.randperm(len(images)).split(128):
            nn.functional.mse_loss(decoder(encoder(images[rows])), images[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(
        "| dFIL | Unbiased bound | Own decoder | Best MSE | Re-identified | Linked | Seconds |\n"
        + "|---" * 7
        + "|"
    )
    for dfil in (10, 1, 0.1, 0.01):
        result = secure_fcil.attack_encoder(
            encoder.requires_grad_(False), victims, images, dfil=dfil, decoder=decoder
        )
        (found,) = result.findings
        own = next(score for score in found.attacks if "decoder" in score.name)
        errors = map(figure, (dfil, result.bound_unbiased, own.mse.value, result.best_mse))
        rates = map(percent, (result.reidentified, found.linked and found.linked.value))
        print(f"| {' | '.join([*errors, *rates])} | {result.seconds:.0f} |", flush=True)


def features(out: Path) -> None:
    """TagFed's uploads without noise, in the CIFAR-100 run of docs/tagfed.md."""
    secure_fcil.run(EXAMPLES / "tagfed-cifar100.toml", out, overrides=["privacy.dfil=off"])
    for score in secure_fcil.attack(out, victims=100, show_records=True).findings[0].attacks:
        print(f"{score.name}: {interval(score.psnr)} dB, SSIM {interval(score.ssim)}")


def gradient(out: Path) -> None:
    """The control of `--target gradients`: single images' gradients on the CNN, in FedAvg's second round."""
    config = load_config(EXAMPLES / "tagfed-cifar100.toml").model_dump(include={"data", "tasks", "split"})
    settings = {"tasks.order": None, "model.backbone": "cnn", "method.name": "fedavg", "method.rounds": 2}
    secure_fcil.run(config, out, overrides=settings | {"tasks.classes": config["tasks"]["classes"][:1]})
    (found,) = secure_fcil.attack(out, "gradients", show_records=True).findings
    for score in (*found.controls, *found.attacks):
        print(f"{score.name}: {interval(score.psnr)} dB over {score.victims} images")


def main() -> None:
    parts = {part.__name__: part for part in (fashion, features, gradient)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("runs", "attacks"))
    options = parser.parse_args()
    parts[options.part](options.out / options.part)


if __name__ == "__main__":
    main()
