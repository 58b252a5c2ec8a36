"""Computes only the rows that a program's results need.

    layouts     where a tensor holds its rows, and a rule for each operation that works row by row
    picked      a slice of a few rows moves back through those operations
    attention   finds attention, written out or not, and which keys its mask lets through
    grids       the tensors that share a batch of positions, and which rows of them are needed
    magnitudes  proves that the other rows are finite, since a NaN would pass through a mask
    needed      computes on each call which rows are needed, and whether the proof holds
    batches     the indices of those rows
    packing     gathers them, and runs the layers on them alone
    padding     the pass that does all this for each grid

What cannot be proved is computed.
"""
