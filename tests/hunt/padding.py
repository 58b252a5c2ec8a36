"""Small transformers on padded batches. In half of them, some detail lets the padding matter."""

import math

import torch

from tests.hunt.program import Call, Program

_VOCABULARY, _LONGEST, _LOWEST = 23, 24, "torch.finfo(torch.float32).min"
_LOWS = ("-inf", "-inf", _LOWEST, _LOWEST, "-1e9", "-1e30")

_POOLINGS = (
    *("x[:, 0]", "x[:, 0].tanh()", "x[:, -1] * 2", "x[:, :1] + 1", "x[:, 1:2].sum(1)"),
    *("(x * w).sum(1) / w.sum(1).clamp(min=1e-9)", "(w.expand(x.shape) * x).mean(1)"),
    *("(w.mT @ x)[:, 0] * 2", "x.masked_fill(w == 0, -1e9).amax(1)"),
    *("torch.where(w > 0, x, 0).sum(1)", "x[torch.arange(B), last]", "x * 1 * (w > 0) + x[:, :1]"),
    *("x.gather(1, last.view(B, 1, 1).expand(B, 1, x.shape[2]))", "torch.where(w > 0, x, 0)"),
)
#: These read padded positions.
_LEAKY_POOLINGS = (
    *("x.mean(1)", "x.amax(1)", "x[:, 1:].mean(1)", "(x * (1 - w)).sum(1)", "(x * w + x).sum(1)"),
    *("(x * (w + 1e-3)).sum(1)", "(x * w.flip(1)).sum(1)", "(x.flip(1) * w).sum(1)", "x * w"),
    *("(x.roll(1, 0) * w).sum(1)", "x.cumsum(1)[:, -1] * 2", "x[0] * 2", "(x * w[:1]).sum(1)"),
    *("torch.where(w > 0, 0, x).sum(1)", "x.softmax(1)[:, 0] * 2", "x[:, 0], x[:, -1] * 2, x"),
)
_ALONG_THE_SEQUENCE = (
    "x = x + F.conv1d(x.mT, s.kernel, padding=1).mT",
    "x = F.avg_pool1d(x.mT, 3, 1, 1).mT",
    "x = F.max_pool1d(x.mT, 3, 1, 1).mT",
    "x = x - x.mean(1, keepdim=True)",
    "x = x + x.roll(1, 1)",
    "x = x + x[:, -1:]",
    "x = x + x.mean(0)",
    "x = x + torch.cat([x[:, 1:], x[:, :1]], 1)",
)
_TWISTS = ("small mask", "pooling", "mixing", "odd mask", "graph break", "embedding", "attention")


class _Writer:
    def __init__(self, builder):
        self.pick, self.chance, self.random = builder.pick, builder.chance, builder.random
        self.twist = self.pick(*_TWISTS) if self.chance(0.55) else "none"
        self.heads, self.depth = self.pick(1, 2, 3, 4), self.pick(2, 4, 8)
        self.width, self.weights = self.heads * self.depth, {}
        self.form = self.pick("booleans", "booleans", "added", "written out", "filled")
        self.low = self.pick("-1.0", "-5.0", "-30.0", "-1e4") if self.is_("small mask") else None
        self.low = self.low or self.pick(*_LOWS)
        if self.is_("small mask") and self.form == "booleans":
            self.form = "added"
        self.is_pre_norm, self.rotates = self.chance(0.5), self.chance(0.25)

    def is_(self, twist):
        return self.twist == twist

    def weight(self, *shape, scale=1.0, around=0.0):
        self.weights[name := f"w{len(self.weights)}"] = torch.randn(shape) * scale + around
        return f"s.{name}"

    def linear(self, x, inputs, outputs):
        bias = self.weight(outputs, scale=0.1) if self.chance(0.7) else None
        return f"F.linear({x}, {self.weight(outputs, inputs, scale=inputs**-0.5)}, {bias})"

    def norm(self, x):
        weight = self.weight(self.width, scale=0.1, around=1)
        if self.chance(0.3):
            return f"(t := {x}) * ((t * t).mean(-1, True) + 1e-5).rsqrt() * {weight}"
        return f"F.layer_norm({x}, [{self.width}], {weight}, {self.weight(self.width, scale=0.1)})"

    def masks(self):
        yield "B, S = ids.shape; p = torch.arange(S); w = mask[..., None].float()"
        yield "last = ((mask != 0) * p).amax(1)"
        yield "seen = (mask != 0)[:, None, None, :]"
        others = ("p[:, None] >= p", "(p[:, None] - p).abs() < 3", "(p >= 0)[:, None]")
        if other := self.pick(*others, "seen.mT", None, None, None):
            yield f"seen = seen & ({other})"
        yield f"added = torch.where(seen, 0.0, {self.low})"
        if self.low != "-inf" and self.chance(0.6 if self.is_("odd mask") else 0.2):
            yield f"added = (1.0 - mask[:, None, None, :].float()) * {self.low}"
        if self.chance(0.15):
            yield f"added = added + {self.weight(self.heads, 1, 1)} * (p[:, None] - p).abs()"

    def attention(self, is_odd):
        width, heads, depth = self.width, self.heads, self.depth
        if self.chance(0.3):
            joined = f"{self.linear('y', width, 3 * width)}.view(B, S, 3, {heads}, {depth})"
            yield f"q, k, v = {joined}.permute(2, 0, 3, 1, 4).unbind()"
        else:
            for name in "qkv":
                split = f"{self.linear('y', width, width)}.view(B, S, {heads}, {depth})"
                yield f"{name} = {split}.transpose(1, 2)"
        if self.rotates:
            yield f"angle = p[:, None] * {self.weight(depth)}"
            for name in "qk":
                turned = f"torch.cat([-{name}[..., {depth // 2}:], {name}[..., :{depth // 2}]], -1)"
                yield f"{name} = {name} * angle.cos() + {turned} * angle.sin()"
        seen, added = "seen", "added"
        if is_odd:
            change = self.pick(".flip(0)", ".flip(3)", ".mT", "[:1]", ".roll(1, 3)", None)
            seen, added = (name + (change or ".new_ones(1, S)") for name in (seen, added))
        yield {
            "booleans": f"y = F.scaled_dot_product_attention(q, k, v, {seen})",
            "added": f"y = F.scaled_dot_product_attention(q, k, v, {added})",
            "written out": f"y = (q @ k.mT / {depth**0.5} + {added}).softmax(-1) @ v",
            "filled": f"y = (q @ k.mT * 0.3).masked_fill(~{seen}, {self.low}).softmax(-1) @ v",
        }[self.form]
        yield f"y = {self.linear(f'y.transpose(1, 2).reshape(B, S, {width})', width, width)}"

    def feed_forward(self):
        width, inner = self.width, self.pick(2, 3) * self.width
        activation = self.pick("F.gelu", "F.relu", "F.silu", "F.leaky_relu")
        up = f"{activation}({self.linear('y', width, inner)})"
        gate = f" * {self.linear('y', width, inner)}" if self.chance(0.2) else ""
        yield f"y = {self.linear(up + gate, inner, width)}"

    def lines(self):
        yield from self.masks()
        table, places = self.weight(_VOCABULARY, self.width), self.weight(_LONGEST, self.width)
        if self.is_("embedding"):
            odd = self.pick(math.inf, math.inf, -math.inf, math.nan, 1e12)
            self.weights[table[2:]][0, self.pick(slice(None), 0)] = odd
        yield f"x = F.embedding(ids, {table}) + {places}[:S]"
        layers = self.pick(1, 2, 2, 3)
        twisted = self.random.randrange(layers)
        for layer in range(layers):
            is_odd = self.is_("attention") and layer == twisted
            for block in (self.attention(is_odd), self.feed_forward()):
                yield f"y = {self.norm('x') if self.is_pre_norm else 'x'}"
                yield from block
                yield f"x = {'x + y' if self.is_pre_norm else self.norm('x + y')}"
            if self.is_("mixing") and layer == twisted:
                self.weights["kernel"] = torch.randn(self.width, self.width, 3) / self.width
                yield self.pick(*_ALONG_THE_SEQUENCE)
        if self.is_("graph break"):
            yield "torch._dynamo.graph_break()"
        leaky = {"pooling": _LEAKY_POOLINGS, "graph break": _LEAKY_POOLINGS[:8]}
        yield f"return {self.pick(*leaky.get(self.twist, _POOLINGS))},"

    def call(self, texts, length, kind):
        places, lengths = torch.arange(length), torch.randint(1, length, (texts, 1))
        mask = {
            "right": places < lengths,
            "left": places.flip(0) < lengths,
            "holes": torch.rand(texts, length) < 0.6,
            "an empty text": places < lengths * (torch.arange(texts)[:, None] > 0),
            "no text": torch.zeros(texts, length, dtype=torch.bool),
            "no padding": torch.ones(texts, length, dtype=torch.bool),
        }[kind]
        ids = torch.randint(1, _VOCABULARY, mask.shape) * mask
        if self.is_("odd mask"):
            numbers = torch.tensor([0, 0.5, 1, 1, 1, 2, -1, 1e-6])
            return Call(kind, (ids, torch.where(mask, numbers[torch.randint(8, mask.shape)], 0)))
        return Call(kind, (ids, mask.long()))


def write(builder):
    writer, pick = _Writer(builder), builder.pick
    source = "\n    ".join(["def program(s, ids, mask):", *writer.lines()])
    # The first call's padding decides which engine is built.
    kinds = [pick("right", "right", "left", "holes"), pick("right", "left", "holes")]
    kinds += [pick("an empty text", "an empty text", "no text"), pick("no padding", "right")]
    texts, length = pick(1, 2, 3, 4, 6), pick(3, 4, 4, 6, 8, 13)
    steps = (pick(0, 1) * (texts > 1), pick(1, 3)) if builder.chance(0.25) else (0, 0)
    calls = [
        writer.call(texts + n * steps[0], length + n * steps[1], k) for n, k in enumerate(kinds)
    ]
    breaks = writer.is_("graph break")
    return Program(
        source,
        tuple(calls),
        writer.weights,
        f"padding, with the twist: {writer.twist}",
        through_dynamo=breaks or builder.chance(0.03),
        skips_padding=breaks,
    )
