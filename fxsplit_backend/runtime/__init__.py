"""The way a call takes.

    graph  runs its steps in order, plans again after a move, and tells `events` what happens
    piece  finds the engine for the call's weights, and builds and checks it if it is new
           -> an `Outcome`: the results, why the host computed them if it did, and any `Move`

Nothing calls upwards: what a piece has to tell its graph is in the outcome.
"""
