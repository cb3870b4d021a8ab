"""Network architectures of deepMNN, MMD-ResNet and scGen, and their shared training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mnnlab.core.device import make_row_slices
from mnnlab.core.progress import track_progress


class ResidualBlock(nn.Sequential):
    """A sequence of layers with a skip connection."""

    def forward(self, input: Tensor) -> Tensor:
        return input + self.compute_update(input)

    def compute_update(self, input: Tensor) -> Tensor:
        """Apply the layers without the skip connection."""
        return super().forward(input)


class PReLU(nn.PReLU):
    """`nn.PReLU` with a backward pass that is several times faster on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        return _PReLUFunction.apply(input, self.weight.to(input.dtype))


class _PReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(input, slope)
        return torch.prelu(input, slope)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        input, slope = ctx.saved_tensors
        masked_gradient = torch.lt(input, 0, out=torch.empty_like(input)).mul_(gradient)
        input_gradient = torch.addcmul(gradient, masked_gradient, slope - 1)
        slope_gradient = masked_gradient.mul_(input).sum().view(1)
        return input_gradient, slope_gradient


def compute_residual_update(network: Any, inputs: Tensor) -> Tensor:
    """Compute `network(inputs) - inputs` for residual blocks, without cancellation error."""
    first_block, *other_blocks = network
    update = first_block.compute_update(inputs)
    for block in other_blocks:
        update = update + block.compute_update(inputs + update)
    return update


def build_deepmnn_network(n_genes: int, width: int) -> nn.Module:
    """Build two residual blocks, each with two layers of linear, batch norm and PReLU."""

    def build_layer(n_inputs: int, n_outputs: int) -> list[nn.Module]:
        return [nn.Linear(n_inputs, n_outputs), nn.BatchNorm1d(n_outputs), PReLU()]

    def build_block() -> ResidualBlock:
        return ResidualBlock(*build_layer(n_genes, width), *build_layer(width, n_genes))

    return nn.Sequential(build_block(), build_block())


def build_mmd_network(n_dimensions: int, width: int) -> nn.Module:
    """Build three residual blocks, initialized close to the identity."""

    def build_layer(n_inputs: int, n_outputs: int) -> list[nn.Module]:
        linear = nn.Linear(n_inputs, n_outputs)
        nn.init.normal_(linear.weight, std=1e-4)
        nn.init.zeros_(linear.bias)
        return [nn.BatchNorm1d(n_inputs), nn.ReLU(), linear]

    def build_block() -> ResidualBlock:
        return ResidualBlock(*build_layer(n_dimensions, width), *build_layer(width, n_dimensions))

    return nn.Sequential(build_block(), build_block(), build_block())


def build_perceptron(n_inputs: int, width: int, n_outputs: int) -> nn.Module:
    """Build scGen's encoder or decoder: two hidden layers and a linear output."""

    def build_layer(n_features: int) -> list[nn.Module]:
        linear = nn.Linear(n_features, width)
        return [linear, nn.BatchNorm1d(width), nn.LeakyReLU(), nn.Dropout(0.2)]

    return nn.Sequential(*build_layer(n_inputs), *build_layer(width), nn.Linear(width, n_outputs))


@dataclass
class EarlyStopping:
    """Stops after `patience` epochs in which the loss improves by no more than `min_delta`."""

    patience: int
    min_delta: float = 0.0
    _best_loss: float = math.inf
    _epochs_without_improvement: int = 0

    def should_stop(self, loss: float) -> bool:
        """Record one epoch's `loss`, and return whether training should stop."""
        if loss < self._best_loss - self.min_delta:
            self._best_loss = loss
            self._epochs_without_improvement = 0
        else:
            self._epochs_without_improvement += 1
        return self._epochs_without_improvement >= self.patience


def run_training_loop(
    run_epoch: Callable[[], dict[str, float]], max_epochs: int, stopping: EarlyStopping, name: str
) -> list[dict[str, float]]:
    """Call `run_epoch` until the `"loss"` that it returns stalls. Return one record per epoch."""
    history = []
    for epoch in track_progress(range(1, max_epochs + 1), f"Training {name}"):
        statistics = run_epoch()
        history.append({"epoch": epoch, **statistics})
        if stopping.should_stop(statistics["loss"]):
            break
    return history


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one gradient step on `loss`."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def draw_minibatches(n_items: int, size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Split shuffled row indices into minibatches of nearly equal size, up to about `size`."""
    # Batch normalization fails on a minibatch of one row.
    n_minibatches = max(1, min(-(-n_items // size), n_items // 2))
    return torch.randperm(n_items).to(device).tensor_split(n_minibatches)


@torch.no_grad()
def predict_in_blocks(network: nn.Module, inputs: Tensor) -> Tensor:
    """Switch `network` to evaluation mode, and apply it to blocks of rows of `inputs`."""
    network.eval()
    row_slices = make_row_slices(len(inputs), inputs.shape[1], inputs.device)
    return torch.cat([network(inputs[rows]) for rows in row_slices])
