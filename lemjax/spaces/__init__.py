"""Search spaces: variable types, and their sampling, mutation, crossover and distance.

A user declares a pytree of variables (`VariableSpec`). `Layout` assigns each variable to a `Block`,
which holds the genes of all variables of one type and implements their operators. `Space` applies
those operators to whole populations. `Embedding` views the genes as real vectors, and `Attributes`
as a table of integers. A `Conditional` adds a selector and its branches' variables to the same
blocks, and `Activity` finds those that a point uses.
"""
