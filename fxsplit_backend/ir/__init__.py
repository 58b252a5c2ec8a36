"""A small tensor language between ATen and the CPU engines, so that what both need is written once.

    ATen graph -> translate (rules/) -> rewrites -> nans -> guards -> an engine's emitter -> call

Every operation has PyTorch's meaning. Where an engine's differs for some values, a pass spells the
operation out, or adds a guard that leaves such a call to the host.
"""
