"""A split graph at run time: ranges, frozen weights, the first-call check, the culprit search."""
