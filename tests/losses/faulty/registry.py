FAULTS = {}  # by name: the adapter, and the check that it must fail


def fails(check, **declaration):
    """Turns a subclass of a correct loss into an adapter of the same name."""

    def register(cls):
        FAULTS[cls.__name__] = cls.adapter(**declaration), check
        return FAULTS[cls.__name__][0]

    return register
