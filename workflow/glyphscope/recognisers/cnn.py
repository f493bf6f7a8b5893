"""A small convolutional network with batch normalisation and affine augmentation.

PyTorch is optional, so it is imported lazily.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import numpy as np

from glyphscope.config.recognisers import NetworkSettings
from glyphscope.errors import TORCH_INSTALL_HINT, InputError
from glyphscope.recognisers.task import TrainingTask

_INPUT_SIDE = 32  # pixels
_BLOCK_CHANNEL_COUNTS = 16, 32, 64  # each block has two convolutions, and halves the side
_DROPOUT_RATE = 0.2
# The default training presents this many images times the square root of their count; heuristic.
_TRAINING_LENGTH_FACTOR = 2000
_MAX_DEFAULT_EPOCH_COUNT = 100
_WARM_UP_FRACTION = 0.25  # of the optimiser steps
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1
# Bound on the random change of each entry of an affine map, in coordinates from -1 to 1.
_MAX_AFFINE_JITTER = 0.17
_PREDICTION_BATCH_SIZE = 256  # images


def _import_torch() -> Any:
    if not find_spec("torch"):
        raise InputError(f"the recogniser `cnn` needs PyTorch: {TORCH_INSTALL_HINT}")
    import torch

    return torch


@contextmanager
def _configure_torch(threads: int) -> Iterator[None]:
    """Run PyTorch deterministically on `threads` threads, and then restore its global state."""
    torch = _import_torch()
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


def _build_network(class_count: int) -> Any:
    import torch
    from torch import nn

    layers: list[Any] = []
    input_channel_count = 1
    for channel_count in _BLOCK_CHANNEL_COUNTS:
        for _ in range(2):
            convolution = nn.Conv2d(input_channel_count, channel_count, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(channel_count), nn.ReLU(inplace=True)]
            input_channel_count = channel_count
        layers.append(nn.MaxPool2d(2))
    output_side = _INPUT_SIDE >> len(_BLOCK_CHANNEL_COUNTS)
    output_layer = nn.Linear(input_channel_count * output_side**2, class_count)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(_DROPOUT_RATE), output_layer)
    return network.to(memory_format=torch.channels_last)


def _resample_images(images: Any, max_jitter: float = 0) -> Any:
    """Return the network's input for N x 1 x height x width uint8 `images`.

    If `max_jitter` is positive, each image is warped by its own random affine map.
    """
    import torch
    from torch.nn import functional

    maps = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    if max_jitter:
        maps += torch.empty_like(maps).uniform_(-max_jitter, max_jitter)
    output_shape = [len(images), 1, _INPUT_SIDE, _INPUT_SIDE]
    grid = functional.affine_grid(maps, output_shape, align_corners=False)
    return functional.grid_sample(images / 255, grid, align_corners=False)


def get_default_epoch_count(image_count: int) -> int:
    """Return an epoch count at which the steps grow with the square root of `image_count`.

    >>> [get_default_epoch_count(count) for count in (100, 1600, 60_000)]
    [100, 50, 9]
    """
    return min(math.ceil(_TRAINING_LENGTH_FACTOR / image_count**0.5), _MAX_DEFAULT_EPOCH_COUNT)


def _train_network(images: Any, labels: Any, class_count: int, settings: NetworkSettings) -> Any:
    import torch

    network = _build_network(class_count).to(images.device)
    batch_count = math.ceil(len(images) / settings.batch)
    epoch_count = settings.epochs or get_default_epoch_count(len(images))
    step_count = epoch_count * batch_count
    optimiser = torch.optim.AdamW(
        network.parameters(), settings.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
    )

    def get_rate_factor(step: int) -> float:
        """Return the one-cycle schedule: a linear warm-up, then a linear decay to 0."""
        progress = (step + 0.5) / step_count
        return min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, get_rate_factor)
    loss_function = torch.nn.CrossEntropyLoss(label_smoothing=_LABEL_SMOOTHING)
    for _ in range(epoch_count):
        for batch in torch.randperm(len(images)).to(images.device).tensor_split(batch_count):
            optimiser.zero_grad()
            logits = network(_resample_images(images[batch], _MAX_AFFINE_JITTER))
            loss_function(logits, labels[batch]).backward()
            optimiser.step()
            schedule.step()
    return network.eval()


@dataclass(frozen=True, eq=False)
class NetworkClassifier:
    """A trained network, as returned by `fit_network`."""

    network: Any  # a `torch.nn.Module` in evaluation mode
    class_count: int

    def predict_proba(self, grey: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return N x classes probabilities for N x height x width uint8 images."""
        torch = _import_torch()
        device = next(self.network.parameters()).device
        with _configure_torch(threads), torch.no_grad():
            batches = torch.tensor(grey[:, None]).split(_PREDICTION_BATCH_SIZE)
            logits = torch.cat(
                [self.network(_resample_images(batch.to(device))) for batch in batches]
            )
            probabilities: np.ndarray = logits.softmax(1).cpu().numpy()
        return probabilities

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the numeric arrays from which `from_arrays` restores the network."""
        state = {name: value.cpu().numpy() for name, value in self.network.state_dict().items()}
        return state | {"class_count": np.array(self.class_count)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`. The restored network runs on the CPU."""
        torch = _import_torch()
        class_count = int(arrays["class_count"])
        with torch.random.fork_rng(devices=[]):
            network = _build_network(class_count)
        network.load_state_dict({name: torch.tensor(arrays[name]) for name in network.state_dict()})
        return cls(network.eval(), class_count)


def fit_network(
    grey: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    settings: NetworkSettings,
    seed: int,
    threads: int,
) -> NetworkClassifier:
    """Train a network, on a GPU if PyTorch finds one.

    Args:
        grey: N x height x width uint8 images with high foreground.
        labels: N class indices below `class_count`.
        class_count: The number of columns that the network predicts.
        settings: The length of training, the batch size and the peak learning rate.
        seed: Seeds the initial weights, the batches and the augmentation.
        threads: The number of CPU threads.
    """
    torch = _import_torch()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = torch.tensor(grey[:, None], device=device)
    targets = torch.tensor(labels, dtype=torch.long, device=device)
    with _configure_torch(threads), torch.random.fork_rng():
        torch.manual_seed(seed)
        network = _train_network(images, targets, class_count, settings)
    model = NetworkClassifier(network, class_count)
    if not np.isfinite(model.predict_proba(grey[:_PREDICTION_BATCH_SIZE], threads)).all():
        raise InputError(
            "the recogniser `cnn` diverged to non-finite probabilities; lower its "
            f"`learning_rate` from {settings.learning_rate}"
        )
    return model


def run(task: TrainingTask) -> np.ndarray:
    model = fit_network(
        task.glyphs.read_grey_images(task.train),
        task.labels,
        len(task.glyphs.classes),
        NetworkSettings(**task.settings["arguments"]),
        task.seed,
        task.threads,
    )
    return model.predict_proba(task.glyphs.read_grey_images(task.test), task.threads)
