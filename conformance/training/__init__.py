"""Checking a whole training step, by the gradients of the parameters.

``families`` lists the cases, and a ``Recipe`` describes the model and the batch of one. The ranks run ``scenarios``.
In the runner, the ``Examiner`` gets the reference, has ``verdicts`` judge the step, and asks ``causes`` why it failed.
"""
