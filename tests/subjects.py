"""A declared loss or step as the engine sees it."""

from conformance import wings
from conformance.core.settings import Settings
from conformance.engine.loading.references import Reference
from conformance.engine.loading.resolving import Implementation


def planned(declaration):
    """For listing and fitting its cases. No rank can load it."""
    return wings.subject_of(Implementation(declaration.name, "", declaration, Reference(None, None)))


def loaded(request):
    """For running its cases too."""
    (subject,) = wings.load([request], Settings())
    return subject
