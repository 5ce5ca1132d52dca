"""How far a correct loss that accumulates in fp32 can be from the exact value.

``docs/check-a-loss/checks.md`` has the formulas.

Tensors here are fp64, with the tokens flattened to one axis.
"""
