"""Control of torch's random draws, so that the preflight can compare batches of different sizes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_UNIFORM = 0.7  # Above the usual drop rates, so that a hand-written dropout keeps its input.
_NORMAL = 0.5


@contextmanager
def fixed_draws(*, constant: bool = False, seed: int = 0) -> Iterator[None]:
    """Make torch's global generators repeatable inside the block, and put them back afterwards.

    A seed gives a row the same draws only at the same position in a batch of the same size. With `constant`,
    every draw is replaced by one typical value, which is the same for a row wherever it stands.
    """
    generators = _generators()
    states = [generator.get_state() for generator in generators]
    try:
        _reseed(seed)
        with _ConstantDraws() if constant else nullcontext():
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _generators() -> list[torch.Generator]:
    """The global generators in use. CUDA has none until it starts, and a run on the CPU must not start it."""
    return [torch.default_generator, *torch.cuda.default_generators]


def _reseed(seed: int) -> None:
    # torch.manual_seed formats a stack trace for each idle backend, which would dominate a small preflight.
    for generator in _generators():
        generator.manual_seed(seed)


class _ConstantDraws(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch's compiler, which takes longer than the whole preflight.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        schema = func._schema.arguments
        named = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
        named |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        if "dropout_p" in named:  # Fused attention draws its mask inside the kernel.
            return func(**named | {"dropout_p": 0.0})
        name = func.overloadpacket.__name__.strip("_").removesuffix("_like")
        if name == "native_dropout":
            return func(named["input"], 0.0, named["train"])
        # A draw with no typical value, such as a permutation, must not depend on the sizes of earlier draws.
        _reseed(0)
        result = func(*args, **kwargs)
        value = _typical(name, named)
        if value is None:
            return result
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


def _typical(name: str, named: dict[str, Any]) -> Tensor | float | None:
    match name:
        case "bernoulli":
            return named.get("p", named["self"]) > 0
        case "rand" | "uniform":
            return (1 - _UNIFORM) * named.get("from", 0) + _UNIFORM * named.get("to", 1)
        case "randn" | "normal":
            return named.get("mean", 0) + _NORMAL * named.get("std", 1)
        case "randint" | "random":
            return (named.get("low", named.get("from", 0)) + (named.get("high", named.get("to")) or 1)) // 2
        case "multinomial":
            return named["self"].topk(1 if named["replacement"] else named["num_samples"]).indices
        case "exponential" | "geometric" | "cauchy" | "log_normal":
            return 1
        case "standard_gamma" | "poisson":
            return named["self"]
        case "sample_dirichlet":
            return named["self"] / named["self"].sum(-1, keepdim=True)
    return None
