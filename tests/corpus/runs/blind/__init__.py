"""Scripts that a model wrote from public bug reports, with no sight of ``conformance parity`` or its tests.

``pairs.json`` has the commands, and each fault's report. ``one_layer_faults.json`` lists those of ``twelve_layers.py``.
"""
