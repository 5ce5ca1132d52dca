"""Whether two commands train the same model. Start at ``procedure``, which says which runs are made and why.

``commands`` runs one under the recorder. ``gaps``, ``rows`` and ``traces`` compare two runs' tensors, data and
activations, and ``noise`` turns such a comparison into tolerances. ``checks`` judges, ``locating`` and ``causes``
explain, and ``recordings`` keeps a reference on disk.
"""
