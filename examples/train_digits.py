"""Train a small ResNet on scikit-learn's 8x8 digits, with the fused kernels.

    python examples/train_digits.py

It saves a checkpoint after each epoch. Run it again, and it goes on from there.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nbops
from nbops import nn, ops, passes

BATCH = 64
PEAK_LR = 0.1


def load_data():
    """Load the digits: images and labels to train on, then a quarter that is held out."""
    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    x, held_out_x, y, held_out_y = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    return (x, y), (held_out_x, held_out_y)


def save_checkpoint(path, model, optimizer, epochs_done):
    """Save the model and the optimiser in one file, so that they cannot get out of step."""
    arrays = {"epochs_done": np.array(epochs_done)}
    for prefix, part in (("model/", model), ("optimizer/", optimizer)):
        arrays |= {prefix + name: array for name, array in part.state_dict().items()}
    nn.save(path, arrays)


def load_checkpoint(path, model, optimizer):
    arrays = nn.load(path)
    for prefix, part in (("model/", model), ("optimizer/", optimizer)):
        names = [name for name in arrays if name.startswith(prefix)]
        part.load_state_dict({name.removeprefix(prefix): arrays[name] for name in names})
    return int(arrays["epochs_done"])


def train_epoch(network, optimizer, images, labels, epoch, epochs):
    order = np.random.default_rng(epoch).permutation(len(images))
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    losses = []
    for index, batch in enumerate(batches):
        progress = (epoch + index / len(batches)) / epochs
        optimizer.lr = PEAK_LR * (1 + math.cos(math.pi * progress)) / 2
        optimizer.zero_grad()
        loss = ops.cross_entropy(network(images[batch]), labels[batch], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.mean(losses)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=10, help="the length of the whole schedule")
    parser.add_argument("--stop-after", type=int, help="pause once this many epochs are done")
    parser.add_argument("--checkpoint", type=Path, default=Path("digits.safetensors"))
    args = parser.parse_args(argv)

    training, (images, labels) = load_data()
    model = nn.ResNet((1, 1), 10, width=16, in_channels=1, small_images=True, rng=0)
    optimizer = nn.SGD(model.parameters(), PEAK_LR, momentum=0.9, weight_decay=5e-4)
    network = nn.staged(model, lambda f: nbops.to_static(f, passes=[passes.fuse_resunit]))

    done = 0
    if args.checkpoint.exists():
        done = load_checkpoint(args.checkpoint, model, optimizer)
        print(f"resuming after epoch {done}, from {args.checkpoint}")
    last = args.epochs if args.stop_after is None else min(args.stop_after, args.epochs)
    for epoch in range(done, last):
        loss = train_epoch(network, optimizer, *training, epoch, args.epochs)
        save_checkpoint(args.checkpoint, model, optimizer, epoch + 1)
        print(f"epoch {epoch + 1}: loss {loss:.4f}")

    model.eval()
    with nbops.no_grad():
        accuracy = np.mean(network(images).numpy().argmax(1) == labels)
    print(f"accuracy on {len(labels)} held-out digits: {accuracy:.2%}")
    return accuracy


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
