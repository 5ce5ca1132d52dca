"""Layouts, which say which part of each tensor each rank holds, one in each file."""

from conformance.losses.cases.case import Case
from conformance.losses.declaration import Adapter, layout_and_head
from conformance.losses.layouts.base import Layout
from conformance.losses.layouts.batch import Batch
from conformance.losses.layouts.mesh import Mesh
from conformance.losses.layouts.sequence import Sequence
from conformance.losses.layouts.vocab import Vocab

LAYOUTS: dict[str, Layout] = {each.name: each for each in (Vocab(), Sequence(), Mesh(), Batch())}


def of(case: Case) -> Layout:
    return LAYOUTS[case.problem.layout]


def of_adapter(adapter: Adapter) -> Layout:
    return LAYOUTS[layout_and_head(adapter.layout)[0]]
