"""Train a small attention force field on a Lennard-Jones system, with one compile for all sizes.

The network gives only an energy. Forces are its gradient, and the loss contains them, so a step
differentiates twice. The model follows DeePMD-kit's se_atten: each atom embeds its neighbours,
lets them attend to one another, and reduces them to a descriptor that no rotation changes.

    python examples/force_field.py [--steps 300] [--device cpu]
"""

import argparse
from typing import NamedTuple

import numpy as np

import nbops
from nbops import Spec, ops

SMOOTH_FROM, CUTOFF = 1.0, 2.2  # in units of the Lennard-Jones diameter
SPACING = 1.15  # of the lattice that the atoms are scattered around
FORCE_WEIGHT = 10.0


class Model(NamedTuple):
    neighbours: int = 32
    embedding: int = 32
    attention: int = 32
    layers: int = 2
    axis: int = 8
    fitting: int = 64


class Frame(NamedTuple):
    positions: np.ndarray  # [atoms, 3]
    neighbours: np.ndarray  # [atoms, neighbours], padded with -1
    energy: np.ndarray
    forces: np.ndarray


def lennard_jones_frame(rng, atoms, model, dtype=np.float32):
    """A cluster of atoms, with the energy and forces of a potential cut off at ``CUTOFF``."""
    side = int(np.ceil(atoms ** (1 / 3)))
    lattice = np.indices((side,) * 3).reshape(3, -1).T[:atoms]
    positions = SPACING * lattice + rng.uniform(-0.06, 0.06, (atoms, 3))
    offsets = positions[None] - positions[:, None]
    distances = np.linalg.norm(offsets, axis=-1) + np.diag(np.full(atoms, np.inf))
    sixth = np.where(distances < CUTOFF, distances**-6.0, 0)
    at_cutoff = 4 * (CUTOFF**-12 - CUTOFF**-6)
    energy = np.sum(4 * (sixth**2 - sixth) - at_cutoff * (sixth > 0)) / 2
    pull = 24 * (sixth - 2 * sixth**2) / distances**2
    forces = np.sum(pull[..., None] * offsets, axis=1)

    nearest = np.argsort(distances, axis=1)[:, : model.neighbours]
    neighbours = np.full((atoms, model.neighbours), -1)
    within = np.take_along_axis(distances, nearest, 1) < CUTOFF
    neighbours[:, : nearest.shape[1]] = np.where(within, nearest, -1)
    positions, energy, forces = (np.asarray(x, dtype) for x in (positions, energy, forces))
    return Frame(positions, neighbours, energy, forces)


def initial_parameters(rng, model, dtype=np.float32):
    width = model.embedding
    layers = {"embed0": (1, width // 2), "embed1": (width // 2, width), "embed2": (width, width)}
    for layer in range(model.layers):
        layers |= {f"{name}{layer}": (width, model.attention) for name in ("query", "key", "value")}
        layers[f"mix{layer}"] = (model.attention, width)
    layers["fit0"] = (width * model.axis, model.fitting)
    layers |= {"fit1": (model.fitting, model.fitting), "fit2": (model.fitting, 1)}

    parameters = {}
    for name, (inputs, outputs) in layers.items():
        parameters[f"{name}.weight"] = rng.standard_normal((inputs, outputs)) / np.sqrt(inputs)
        parameters[f"{name}.bias"] = 0.1 * rng.standard_normal(outputs)
    for layer in range(model.layers):
        parameters |= {f"norm{layer}.weight": np.ones(width), f"norm{layer}.bias": np.zeros(width)}
    return {name: value.astype(dtype) for name, value in parameters.items()}


def energy(parameters, positions, neighbours, model, lib=ops):
    """Predict the energy. ``lib`` is ``nbops.ops``, or PyTorch under the same names."""

    def dense(name, x):
        return x @ parameters[f"{name}.weight"] + parameters[f"{name}.bias"]

    def unit(x):
        return x * lib.rsqrt((x * x).sum(-1)[..., None] + 1e-6)

    present = neighbours >= 0
    offsets = positions[lib.where(present, neighbours, 0)] - positions[:, None]
    distance = lib.sqrt(lib.where(present, (offsets * offsets).sum(-1), 1.0))
    u = (lib.clip(distance, SMOOTH_FROM, CUTOFF) - SMOOTH_FROM) / (CUTOFF - SMOOTH_FROM)
    switch = lib.where(present, 1 + u**3 * (-10 + u * (15 - 6 * u)), 0.0)
    direction = offsets / distance[..., None]
    radial = (switch / distance)[..., None]
    environment = lib.concatenate([radial, radial * direction], -1)

    hidden = lib.tanh(dense("embed1", lib.tanh(dense("embed0", 4 * radial - 2))))
    hidden = hidden + lib.tanh(dense("embed2", hidden))
    both = switch[:, :, None] * switch[:, None, :]
    gate = both * (direction @ direction.mT)
    for layer in range(model.layers):
        q, k, v = (unit(dense(f"{name}{layer}", hidden)) for name in ("query", "key", "value"))
        weights = lib.softmax((q @ k.mT + 20) * both - 20, -1) * gate
        norm = parameters[f"norm{layer}.weight"], parameters[f"norm{layer}.bias"]
        hidden = hidden + dense(f"mix{layer}", weights @ v)
        hidden = lib.layer_norm(hidden, (model.embedding,), *norm)

    moments = environment.mT @ hidden * (8 / model.neighbours)
    descriptor = (moments.mT @ moments[..., : model.axis]).reshape(-1, model.embedding * model.axis)
    fitted = lib.tanh(dense("fit0", descriptor))
    return dense("fit2", fitted + lib.tanh(dense("fit1", fitted))).sum()


def errors(predicted, slope, frame):
    """The loss, from the predicted energy and its gradient."""
    per_atom = (predicted - frame.energy) / frame.positions.shape[0]
    return per_atom**2 + FORCE_WEIGHT * ((slope + frame.forces) ** 2).mean()


def loss(parameters, frame, model):
    of_positions = nbops.value_and_grad(energy, argnums=1)
    return errors(*of_positions(parameters, frame.positions, frame.neighbours, model), frame)


def frame_specs(model, dtype="float32"):
    """Describe a frame to ``nbops.compile``, with a symbolic number of atoms."""
    vectors = Spec(("atoms", 3), dtype)
    return Frame(vectors, Spec(("atoms", model.neighbours), "int64"), Spec((), dtype), vectors)


def training_step(state, frame, rate, model):
    """One step of Adam. ``state`` has each parameter with its two moving averages."""
    parameters = {name: parameter for name, (parameter, _, _) in state.items()}
    value, gradients = nbops.value_and_grad(loss)(parameters, frame, model)
    updated = {}
    for name, (parameter, mean, square) in state.items():
        mean = 0.9 * mean + 0.1 * gradients[name]
        square = 0.99 * square + 0.01 * gradients[name] ** 2
        updated[name] = parameter - rate * mean * ops.rsqrt(square + 1e-12), mean, square
    return value, updated


def train(model, steps, device="cpu", atoms=(20, 64), report=print):
    """Train on random frames, and return the loss of every step."""
    rng = np.random.default_rng(0)
    state = {
        name: tuple(nbops.tensor(x, device=device) for x in (value, 0 * value, 0 * value))
        for name, value in initial_parameters(rng, model).items()
    }
    step = nbops.compile(training_step, specs=[None, frame_specs(model)])
    losses = []
    for index in range(steps):
        frame = lennard_jones_frame(rng, int(rng.integers(*atoms)), model)
        frame = Frame(*(nbops.tensor(array, device=device) for array in frame))
        value, state = step(state, frame, 5e-3 * (1 - 0.9 * index / steps), model)
        losses.append(float(value))
        if index % 20 == 0 or index == steps - 1:
            report(f"step {index:4}  {frame.positions.shape[0]:3} atoms  loss {losses[-1]:9.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    train(Model(), options.steps, options.device)
