"""The job of `benchmarks.federation` as Flower's users write it. The folder in $JOB holds its inputs."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from secure_fcil.models.networks import mlp

FOLDER = Path(os.environ["JOB"])
JOB = json.loads((FOLDER / "job.json").read_text())


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = mlp((1, 28, 28), JOB["width"]), nn.Linear(JOB["width"], 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 16 * self.head(normalize(self.backbone(x), dim=1))


def initial() -> dict[str, torch.Tensor]:
    with np.load(FOLDER / "initial.npz") as weights:
        return {name: torch.from_numpy(weights[name]) for name in Network().state_dict()}


@cache
def records(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(FOLDER / f"{name}.npz") as stored:
        return torch.from_numpy(stored["x"]) / 255, torch.from_numpy(stored["y"])


@cache
def network() -> Network:
    return Network()


def train(client: int, weights: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], int]:
    model, (x, y) = network(), records(f"client-{client}")
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), JOB["learning_rate"], JOB["momentum"], fused=True)
    for batch in torch.randperm(len(y)).tensor_split(-(-len(y) // JOB["batch_size"])):
        cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), len(y)


@torch.no_grad()
def conclude(weights: dict[str, torch.Tensor]) -> None:
    model, (x, y) = network(), records("test")
    model.load_state_dict(weights)
    torch.save(weights, FOLDER / "model.pt")
    (FOLDER / "accuracy").write_text(str(float((model(x).argmax(1) == y).float().mean())))


client = ClientApp()
server = ServerApp()


@client.train()
def train_message(message: Message, context: Context) -> Message:
    weights = message.content["arrays"].to_torch_state_dict()
    trained, count = train(int(context.node_config["partition-id"]), weights)
    content = RecordDict({"arrays": ArrayRecord(trained), "metrics": MetricRecord({"num-examples": count})})
    return Message(content, reply_to=message)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=JOB["clients"], min_available_nodes=JOB["clients"])
    conclude(strategy.start(grid, ArrayRecord(initial()), JOB["rounds"]).arrays.to_torch_state_dict())
