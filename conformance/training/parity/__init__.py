"""Whether two commands train the same model. Start at ``procedure``, which says which runs are made and why.

``commands`` runs one under the recorder, ``checks`` has the judge compare two, and ``recordings`` keeps a reference.
"""
