"""The way a call takes.

    serving    graph -> piece -> the first variant of its table that holds -> run -> observe
                                 none holds -> the builder hears of it, and PyTorch serves

    building   propose -> build -> check -> time -> install, in the worker's thread

Nothing calls upwards: what a piece has to tell its graph is in the `Outcome` of a call.
"""
