"""The figures of docs/attacks.md: `python -m benchmarks.attacks fashion|features|gradient`."""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

import secure_fcil
from attacks.attackers.view import View
from benchmarks.accuracy import EXAMPLES
from secure_fcil.config_file import load_config
from secure_fcil.data.sources import load_data
from secure_fcil.reporting.formats import figure, interval, percent


def _image_network(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1], nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28)))


def _train(model: nn.Module, inputs: Tensor, images: Tensor, noise_std: float = 0.0) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(10):
        for rows in torch.randperm(len(images)).split(256):
            noised = inputs[rows] + noise_std * torch.randn_like(inputs[rows]) if noise_std else inputs[rows]
            nn.functional.mse_loss(model(noised), images[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()


def plain_inverter(view: View) -> Tensor:
    """The peer: an MLP from noised codes to images."""
    (release,), network = view.releases, _image_network(64, 512, 512, 784)
    codes = release.encoder(view.prior.x)
    unit = (codes.var() + release.noise_std**2).sqrt()
    _train(network, codes / unit, view.prior.x, release.noise_std / float(unit))
    return network(release.values / unit)


def fashion(out: Path) -> None:
    """64-value codes of an MLP autoencoder. The victims are 500 test images, without labels."""
    dataset = load_data(load_config(EXAMPLES / "fashion.toml").data, seed=0)
    images, victims = dataset.train.read()[0], dataset.test.read()[0][:500]
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.GELU(), nn.Linear(512, 64))
    decoder = _image_network(64, 512, 784)
    _train(nn.Sequential(encoder, decoder), images, images)
    encoder.requires_grad_(False)
    print(
        "| dFIL | Unbiased bound | Own decoder | Plain inverter | Best of the others | Linked |\n"
        + "|---" * 6
        + "|"
    )
    for dfil in (10, 1, 0.1, 0.01):
        result = secure_fcil.attack_encoder(
            encoder, victims, images, dfil=dfil, decoder=decoder, attacks={"plain": plain_inverter}
        )
        (found,) = result.findings
        scores = {score.name: score for score in found.attacks}
        groups = [scores.pop("the model's own decoder")], [scores.pop("plain")], scores.values()
        cells = [
            f"{figure(min(s.mse.value for s in group))}, {percent(max(s.reidentified.value for s in group))}"
            for group in groups
        ]
        linked = percent(found.linked and found.linked.value)
        print(f"| {dfil} | {figure(result.bound_unbiased)} | {' | '.join(cells)} | {linked} |", flush=True)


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
