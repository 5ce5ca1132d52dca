"""Who holds what, one layout to a file."""

from conformance.cases.case import Case
from conformance.layouts.base import Layout
from conformance.layouts.batch import Batch
from conformance.layouts.linear import Linear
from conformance.layouts.mesh import Mesh
from conformance.layouts.sequence import Sequence
from conformance.layouts.vocab import Vocab

LAYOUTS: dict[str, Layout] = {each.name: each for each in (Vocab(), Sequence(), Linear(), Mesh(), Batch())}


def of(case: Case) -> Layout:
    return LAYOUTS[case.problem.layout]
