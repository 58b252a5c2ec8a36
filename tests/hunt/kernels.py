"""What has a form of its own: recurrent layers, group norms, sorts, lookups, experts."""

import torch

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_AFTER = ("x", "x", "x.relu()", "F.leaky_relu(x, 0.1)", "x * 2 + 1", "x[..., :1]", "x.mean(-1)")
_IMAGES = ("normal", "flat", "mostly flat", "offset", "bytes", "small", "huge", "uneven", "spike")


def write(b):
    title, also = b.pick(
        _recurrent, _recurrent, _group_norm, _group_norm, _sort, _columns, _experts
    )(b)
    b.attempt(lambda b: f"x = {b.pick(*_AFTER)}")
    return b.finish(f"kernels, {title}", also)


def _linear(b, outputs):
    return f"x = F.linear(x, {b.normal(outputs, b.shape[-1], scale=0.5)}, {b.normal(outputs)})"


def _recurrent(b):
    cell, layers, width = b.pick(*_GATES), b.pick(1, 1, 2, 3), b.pick(1, 3, 8, 17, 64)
    both, has_biases, batch_first = b.chance(0.5), b.chance(0.8), b.chance(0.5)
    kinds = ["normal", b.pick("wide", "zeros", "small", "flat", "bytes", "large")]
    b.start([b.pick(1, 2, 7, 20), b.pick(1, 2, 5), b.pick(1, 4, 33)], kinds, [0, 1])
    if b.chance(0.4):
        b.add(_linear(b, b.pick(width, 5)))
    rows, weights = _GATES[cell] * width, []
    for layer in range(layers):
        for _ in range(1 + both):
            depths = width * (1 + both) if layer else b.shape[-1], width
            weights += [b.normal(rows, depth, scale=0.5 * depth**-0.5) for depth in depths]
            weights += [b.normal(rows, scale=0.3) for _ in range(2 * has_biases)]
    count, batch = layers * (1 + both), 0 if batch_first else 1
    states = [
        b.pick(
            f"x.new_zeros({count}, x.shape[{batch}], {width})",
            b.input([count, b.shape[batch], width], torch.randn),
            f"{b.normal(count, 1, width)}.repeat(1, x.shape[{batch}], 1)",
        )
        for _ in range(2)
    ]
    state, results = (", ".join(states), "h, c") if cell == "lstm" else (states[0], "h")
    settings = f"{has_biases}, {layers}, 0.0, False, {both}, {batch_first}"
    b.add(f"x, {results} = torch.{cell}(x, ({state}), [{', '.join(weights)}], {settings})")
    if b.chance(0.4):
        b.add(b.pick("x = x[-1]", "x = x[:, -1]", "x = x[0]", "x = h[-1]", _linear(b, 3)))
    return "a recurrent layer", b.pick((), ("h",), ("c",), ("h", "c"))


def _group_norm(b):
    groups = b.pick(1, 2, 3, 8)
    channels = groups * b.pick(1, 2, 4)
    image = b.pick([1, 1], [5, 7], [16, 16], [1, 300], [40, 33], [3, 4, 5])
    kinds = [b.pick(*_IMAGES) for _ in range(2)]
    b.start([b.pick(1, 2, 3), channels, *image], kinds, [0, 2], channels_last=b.chance(0.3))

    def convolution(b):
        weight = b.normal(channels, channels, *[b.pick(1, 3)] * len(image), scale=0.2)
        return f"x = F.conv{len(image)}d(x, {weight}, {b.normal(channels)}, padding='same')"

    def norm(b):
        weight, bias = (b.normal(channels) if b.chance(0.8) else None for _ in range(2))
        return f"x = F.group_norm(x, {groups}, {weight}, {bias}, {b.pick(1e-5, 1e-6)})"

    def activation(b):
        return f"x = {b.pick('F.silu(x)', 'F.leaky_relu(x, 0.2)', 'F.leaky_relu(x) + x')}"

    for step, chance in ((convolution, 0.5), (norm, 1), (activation, 0.5), (convolution, 0.3)):
        if b.chance(chance):
            b.attempt(step)
    return "a group norm", ()


def _integers(b, shape, low, high):
    return b.input(shape, lambda sizes: torch.randint(low, high, sizes))


def _sort(b):
    b.start([b.pick(2, 32, 33, 100, 257, 3000), b.pick(1, 6)], ["normal", "whole"], [0])
    keys = _integers(b, b.shape[:1], *b.pick((0, 2), (0, 64), (-9, 9), (-4000, 4000), (5, 6)))
    keys = b.pick(keys, keys, f"{keys}.int()", f"({keys} // 3)", "(x[:, 0] > 0).long()")
    b.add(f"keys, order = {keys}.sort(stable=True, descending={b.chance(0.4)})")
    b.add(f"x = x[order] {b.pick('', '* keys[:, None]', '+ x')}")
    undone = "torch.zeros_like(x).index_copy(0, order, x)", "x[order.argsort(stable=True)]"
    others = "x.index_add(0, order, x)", "x.T.index_copy(1, order, x.T * 2)", "x"
    b.add(f"x = {b.pick(*undone, *others, 'x.repeat(2, 1).index_copy(0, order, x)')}")
    return "a sort of integers", b.pick((), ("keys", "order"))


def _columns(b):
    sizes = [b.pick(1, 2, 7, 300) for _ in range(b.pick(2, 3, 9))]
    b.start([b.pick(1, 4, 50), 3], ["normal", "normal"], [0])
    ids = b.input([b.shape[0], len(sizes)], lambda s: (torch.rand(s) * torch.tensor(sizes)).long())
    whole, column = b.pick(
        (ids, "ids[:, {}]"), (f"{ids}.T", "ids[{}]"), (f"{ids}.int()", "ids[:, {}]")
    )
    found = []
    for _ in range(b.pick(len(sizes), 2 * len(sizes))):
        place = b.random.randrange(-len(sizes), len(sizes))
        table, index = b.normal(sizes[place] + b.pick(0, 0, 5), 3), column.format(place)
        forms = f"F.embedding({index}, {table})", f"{table}.index_select(0, {index})"
        found.append(b.pick(*forms, forms[0], f"{table}[{index}]"))
    b.add(f"ids = {whole}", f"x = torch.{b.pick('cat', 'stack')}([x, {', '.join(found)}], 1)")
    return "lookups by column", ()


def _experts(b):
    import transformers.integrations.moe  # noqa: F401  Defines the grouped product of float32.

    count, width = b.pick(2, 4, 9), b.pick(3, 16, 40)
    b.start([b.pick(1, 2, 12, 70), width], ["normal", b.pick("wide", "small", "flat")], [0])
    ids = _integers(b, b.shape[:1], 0, b.pick(count, count, 1, 2))
    b.add(
        f"keys, order = {ids}.sort(stable=True)",
        f"ends = keys.float().histc({count}, 0, {count - 1}).cumsum(0, dtype=torch.int32)",
        "x = x[order]",
    )
    for _ in range(b.pick(1, 2)):
        depth, outputs = b.shape[1], b.pick(1, 8, 48)
        weights = b.pick(b.normal(count, depth, outputs), f"{b.normal(count, outputs, depth)}.mT")
        b.add(f"x = torch.ops.transformers.grouped_mm_fallback(x, {weights}, ends)")
        b.add(f"x = {b.pick('x', 'F.silu(x)', f'x + {b.normal(count, outputs)}[keys]')}")
    b.add("x = torch.zeros_like(x).index_copy(0, order, x)")
    return "grouped products", ()
