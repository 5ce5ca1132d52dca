FAULTS = {}  # by name: the adapter, and the check that it must fail
ONLY_WITH = {}  # by name: the settings that it takes, where level standard is not enough
CLASSES = {}  # by name: its class, and the keywords of its declaration


def fails(check, only_with=None, **declaration):
    """Turns a subclass of a correct loss into an adapter of the same name."""

    def register(cls):
        FAULTS[cls.__name__] = cls.adapter(**declaration), check
        CLASSES[cls.__name__] = cls, declaration
        ONLY_WITH[cls.__name__] = only_with or {}
        return FAULTS[cls.__name__][0]

    return register
