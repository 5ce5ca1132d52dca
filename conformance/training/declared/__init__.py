"""Checking a declared training step. Start at ``procedure``, which says which calls a case makes and why.

``planning`` lists the cases. On the ranks, ``stepping`` records the step and ``oracle`` the right gradient. In the
runner, ``runs`` asks for those, ``trials`` holds the step to its references, and ``checks`` has the judge compare them.
"""
