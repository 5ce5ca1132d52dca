"""Checking a whole training step, by the gradients of the model's parameters. ``docs/trainers.md`` is the manual.

``families`` lists the cases, and a ``Recipe`` describes the model and the batch of one. The ranks run ``scenarios``.
In the runner, the ``Examiner`` gets the reference, has ``verdicts`` judge the step, and asks ``causes`` why it failed.
"""
