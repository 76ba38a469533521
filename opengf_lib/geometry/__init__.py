"""Grids, morphology, neighbour search and triangulation on arrays, with no file I/O."""
