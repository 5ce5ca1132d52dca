"""Checking a whole training step, by the gradients of the model's parameters.

``planning`` lists the cases. The ranks run the step in ``stepping``, and rank 0 the reference in ``reference``. In the
runner, the ``examiner`` gathers both, ``checks`` judges them, and ``causes`` says why a gradient is wrong.
"""
