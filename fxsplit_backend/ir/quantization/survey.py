"""Looks at a program's layers on real calls: their inputs' ranges, and what each recipe would do.

A recipe's *noise* is the square of the relative error that it alone would add to the results. One
backward pass from a random direction gives the gradient at every layer, and the layer's real
rounding error times that gradient gives the noise. So no engine is built for it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxsplit_backend.ir.evaluate import compute, evaluate
from fxsplit_backend.ir.program import Program
from fxsplit_backend.ir.quantization.layers import Layer, weight_of
from fxsplit_backend.ir.quantization.recipes import Kernels, Ranges, Recipe, cost_of, recipes_for
from fxsplit_backend.ir.quantization.rewrite import Rewriter
from fxsplit_backend.ir.value import FLOAT, Value

Call = Sequence[Any]

#: No further call is traced once this many elements of activations are held.
_MOST_ELEMENTS = 1 << 25
#: Calls with fewer rows, such as a classifier's, show too little of a channel's range to fix it.
_LEAST_ROWS = 8
#: The rounding of a linear layer's weight is tried on this many of its columns.
_COLUMNS = 128
#: Results this large may be masks, such as a logit less 10,000, and then say nothing about the
#: scale of the others.
MASK = 9e3
#: Logits may diverge by this times the tolerance's square, and the perplexity grows by as much.
DIVERGENCE_PER_NOISE = 0.75
#: Stands for a noise that is no number.
_LOUDEST = 1e12


@dataclass(frozen=True)
class Option:
    """For one layer. `saving` is in the units of `cost_of`."""

    recipe: Recipe
    noise: float
    saving: float


@dataclass(frozen=True)
class Probe:
    """A call to survey. The positions are among the program's results.

    `wrong` has what an engine's results were off by. `logits` are judged as text.
    """

    call: Call
    wrong: Mapping[int, Tensor]
    logits: int | None


@torch.no_grad()
def ranges_in(program: Program, layers: Mapping[str, Layer], call: Call) -> dict[str, Ranges]:
    readers: dict[Value, list[str]] = {}
    for name, layer in layers.items():
        readers.setdefault(layer.input, []).extend([name] * (layer.kind != "table"))
    found: dict[str, Ranges] = {}

    def watch(value: Value, tensor: Tensor) -> Tensor:
        for name in readers.get(value, ()):
            rows = _by_channel(tensor, layers[name].channel_axis)
            facts = torch.stack([rows.amin(0), rows.amax(0), rows.mean(0), rows.square().mean(0)])
            if facts.isfinite().all():
                found[name] = Ranges(*facts.double().numpy())
        return tensor

    evaluate(program, call, watch)
    return found


def merged(calls: Sequence[Mapping[str, Ranges]]) -> dict[str, Ranges]:
    found = {}
    for name in {name: None for call in calls for name in call}:
        low, high, mean, square = np.stack([astuple(c[name]) for c in calls if name in c], 1)
        found[name] = Ranges(low.min(0), high.max(0), mean.mean(0), square.mean(0))
    return found


def unlike_halves(calls: Sequence[Mapping[str, Ranges]]) -> tuple[list[int], list[int], float]:
    """The calls' positions, divided along the direction in which they differ most, and in how many
    ways they differ. Crops of five photographs have about as few, however many they are.

    Live inputs are less like a warm-up's than those are like each other. The first half has the
    smaller values, so that scales from it clip the second.
    """
    names = [name for name in calls[0] if all(name in call for call in calls)]
    sizes = np.sqrt([np.concatenate([[0], *(c[name].square for name in names)]) for c in calls])
    sizes /= sizes.mean(0) + 1e-30
    centred = sizes - sizes.mean(0)
    spreads, directions = np.linalg.eigh(centred @ centred.T)
    direction, variety = directions[:, -1], spreads.sum() ** 2 / ((spreads**2).sum() + 1e-300)
    order = np.argsort(direction * (1 if direction @ centred.sum(1) >= 0 else -1)).tolist()
    return order[: len(calls) // 2], order[len(calls) // 2 :], float(variety)


def _by_channel(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


@dataclass(frozen=True)
class _Trace:
    """Of one call: the inputs and results of all that read a layer's input, and their gradients."""

    values: dict[Value, Tensor]
    gradients: dict[Value, Tensor]


def options_of(
    program: Program,
    layers: Mapping[str, Layer],
    ranges: Mapping[str, Ranges],
    kernels: Kernels,
    bits: int,
    probes: Sequence[Probe],
    earlier: Mapping[str, Sequence[Option]],
) -> dict[str, list[Option]]:
    """Clipping shows only in calls that did not give the `ranges`.

    A layer keeps its `earlier` options and their savings, each with the larger of its noises.
    """
    traces = list(_traces(program, layers, probes))
    found: dict[str, list[Option]] = {}
    for name, layer in layers.items():
        recipes = recipes_for(layer, kernels, bits, is_calibrated=name in ranges)
        found[name] = []
        if options := earlier.get(name) or _worthwhile(layer, recipes, kernels, bits, traces):
            noise_of: Callable[[Rewriter], float] = functools.partial(_noise, layer, traces)
            if layer.kind == "linear":
                noise_of = _linear_noise(layer, traces, ranges.get(name))
            for option in options:
                rewriter = Rewriter(layer, layer.input, option.recipe, ranges.get(name), kernels)
                noise = max(option.noise, min(_LOUDEST, noise_of(rewriter)))
                found[name].append(replace(option, noise=noise))
    return found


def _worthwhile(
    layer: Layer, recipes: Sequence[Recipe], kernels: Kernels, bits: int, traces: Sequence[_Trace]
) -> list[Option]:
    """None for a layer with no gradient, such as one that only decides a comparison."""
    if not any(t.gradients and t.gradients[p].any() for t in traces for p in layer.products):
        return []
    known = [trace.values for trace in traces]
    inputs = np.mean([values[layer.input].numel() for values in known])
    results = np.mean([sum(values[p].numel() for p in layer.products) for values in known])
    if layer.kind == "linear" and inputs < _LEAST_ROWS * known[0][layer.input].shape[-1]:
        recipes = [recipe for recipe in recipes if recipe.scales != "fixed"]
    # int4 is for one token at a time, when reading the weights takes all the time.
    sizes = (float(inputs), float(results)) if bits == 8 else (0.0, 0.0)
    in_float = cost_of(layer, None, kernels, *sizes)
    options = (Option(r, 0.0, in_float - cost_of(layer, r, kernels, *sizes)) for r in recipes)
    return [option for option in options if option.saving > 0]


def _traces(
    program: Program, layers: Mapping[str, Layer], probes: Sequence[Probe]
) -> Iterator[_Trace]:
    readers = {reader for layer in layers.values() for reader in layer.readers}
    held, generator = 0, torch.Generator().manual_seed(0)
    for probe in probes:
        yield (trace := _trace(program, readers, probe, generator))
        if (held := held + sum(t.numel() for t in trace.values.values())) > _MOST_ELEMENTS:
            return


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(
    program: Program, readers: set[Value], probe: Probe, generator: torch.Generator
) -> _Trace:
    wanted = readers.union(x for reader in readers for x in reader.inputs if x.op != "constant")
    values: dict[Value, Tensor] = {}

    def watch(value: Value, tensor: Tensor) -> Tensor:
        if value in wanted:
            values[value] = tensor.requires_grad_() if value in readers else tensor
        return tensor

    pairs = []
    for position, result in enumerate(evaluate(program, probe.call, watch)):
        if program.results[position].kind is FLOAT and result.requires_grad:
            pairs.append((result, _direction(result.detach(), position, probe, generator)))
    ordered, gradients = [value for value in values if value in readers], {}
    if pairs:
        results, directions = zip(*pairs, strict=True)
        leaves = [values[value] for value in ordered]
        found = torch.autograd.grad(results, leaves, directions, materialize_grads=True)
        gradients = {v: g.nan_to_num(0, 0, 0) for v, g in zip(ordered, found, strict=True)}
    return _Trace({value: tensor.detach() for value, tensor in values.items()}, gradients)


def _direction(result: Tensor, position: int, probe: Probe, generator: torch.Generator) -> Tensor:
    """Has a term for each measure of error, so the noise along it sums their squares."""
    ordinary, is_text = _is_ordinary(result.abs()), position == probe.logits

    def plain(tensor: Tensor) -> Tensor:
        return (centred(tensor) if is_text else tensor).where(ordinary, 0).nan_to_num(0, 0, 0)

    want = plain(result)
    direction = torch.randn(want.shape, generator=generator) / (torch.linalg.vector_norm(want) or 1)
    if is_text:
        chances, tokens = result.softmax(-1).nan_to_num(0), want.numel() // want.shape[-1]
        drawn = chances.sqrt() * torch.randn(want.shape, generator=generator)
        drawn -= chances * drawn.sum(-1, keepdim=True)
        direction = plain(direction) + drawn / (2 * DIVERGENCE_PER_NOISE * tokens) ** 0.5
    elif position in probe.wrong and want.any():
        # The maximum norm: a rare token's error has one direction, in which it dwarfs the rest.
        wrong = plain(probe.wrong[position])
        wrong = wrong / (wrong.abs().max() or 1)
        direction += wrong**3 / (wrong**4).sum().clamp_min(1) / want.abs().max()
    return direction * ordinary


def centred(logits: Tensor) -> Tensor:
    """Less each row's mean, in which masks have no part."""
    unmasked = (logits := logits.float()).where(logits.abs() < MASK, torch.nan)
    return logits - unmasked.nanmean(-1, keepdim=True).nan_to_num(0)


def _is_ordinary(sizes: Tensor) -> Tensor:
    """Large values are masks only if a gap parts them from some others."""
    small = sizes < MASK / 10
    has_gap = small.any() and torch.equal(small, sizes < MASK)
    return small if has_gap else sizes < 1e30


@torch.no_grad()
def _noise(layer: Layer, traces: Sequence[_Trace], rewriter: Rewriter) -> float:
    """Errors of the input add up along a row, and errors of a weight along a column."""
    new = {reader: rewriter.rewritten(reader) for reader in layer.readers}
    noises = []
    weights: dict[Value, Tensor] = {}
    for trace in traces:
        known, noise = {**trace.values, **weights}, 0.0
        for reader in filter(trace.gradients.__contains__, new):
            effect = (compute(new[reader], known) - known[reader]) * trace.gradients[reader]
            rows = _by_channel(effect, 1 if layer.kind == "convolution" else -1)
            noise += float(rows.sum(0).square().sum() + rows.sum(1).square().sum()) / 2
        weights = {value: tensor for value, tensor in known.items() if value.op == "dequantize"}
        noises.append(noise)
    return float(np.mean(noises))


@torch.no_grad()
def _linear_noise(
    layer: Layer, traces: Sequence[_Trace], ranges: Ranges | None
) -> Callable[[Rewriter], float]:
    """As `_noise`, but the two errors are taken apart, so that no recipe costs a whole product."""
    if not (traces := [trace for trace in traces if trace.gradients]):
        return lambda _: 0.0
    x = torch.cat([_by_channel(trace.values[layer.input], -1) for trace in traces])
    centred = x if ranges is None else x - torch.tensor(ranges.mean, dtype=x.dtype)
    at_input, samples = torch.zeros_like(x), []
    for product in layer.products:
        weight = compute(weight_of(product))
        gradient = torch.cat([_by_channel(trace.gradients[product], -1) for trace in traces])
        at_input.addmm_(gradient, weight.T)
        columns, shares = _sample_of((gradient.square().sum(0) * weight.square().sum(0)).double())
        samples.append((weight[:, columns], centred.T @ gradient[:, columns], shares))

    @torch.no_grad()
    def noise_of(rewriter: Rewriter) -> float:
        # A row's sum has what errors of one sign add up to, but for a rare token it is one draw.
        by_element = rewriter.input_error(x) * at_input
        noise = (by_element.sum(1).square().sum() + by_element.square_().sum()) / 2
        for weights, at_weights, shares in samples:
            effects = rewriter.weight_error(weights) * at_weights
            noise += (effects.square().sum(0) / shares).sum()
        return float(noise) / len(traces)

    return noise_of


def _sample_of(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Positions, drawn in proportion to `sizes`, and how often each is to be expected."""
    expected = _COLUMNS * (sizes + 1e-100) / (sizes + 1e-100).sum()
    places = torch.searchsorted(expected.cumsum(0), torch.arange(_COLUMNS) + 0.5)
    places = places.clamp_max(len(sizes) - 1)
    return places, expected[places].float()
