"""A small tensor language between ATen and the CPU engines, so that what both need is written once.

    ATen graph -> translate (rules/) -> passes/ (rewrites, nans, guards, precision) -> an emitter

`schema` lists the operations, and `verifier` holds a program to it. Every operation has PyTorch's
meaning. Where an engine's differs for some values, a pass spells the operation out, or adds a guard
that leaves such a call to the host. Nothing here knows an engine, the process or the cache.
"""
