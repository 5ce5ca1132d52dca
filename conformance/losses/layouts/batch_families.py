"""Test cases for a loss over a split batch, by mesh shape. A *family* is a named case, run in several dtypes."""

import functools
from collections.abc import Iterator
from typing import Any

from conformance.losses.cases.choices import BatchContents, MeshPlacement
from conformance.losses.cases.problem import Family, also_at_quick, edition, family
from conformance.losses.cases.table import EVERYTHING, WATCHED, WEIGH
from conformance.losses.layouts.mesh import named_shapes

# Where documents end, as distances from each edge between shards.
DOCUMENTS = {
    "ragged": (-4, 3),
    "at_edges": (0,),
    "before_edges": (-1,),
    "after_edges": (1,),
    "short": (-1, 0, 1, 2),
    "one": (),
}
# In zigzag order a document is cut into 2 * sp pieces, so these lengths are in units of 2 * sp positions.
ZIGZAG_DOCUMENTS = {"ragged": (1, 3, 2), "at_edges": (3,), "before_edges": (2, 1), "after_edges": (4, 1), "short": (1,)}
ZIGZAG_DOCUMENTS |= {"many": (2, 1, 4), "long": (1, 4)}
MASKS = ("prompts", "first_rank", "last_rank", "first_micro_batch", "all_but_the_edges")


def families(ranks: int) -> Iterator[Family]:
    for name, shape in named_shapes(ranks):
        released = edition(2, *_released(name, shape))
        yield from released
        if shape["dp"] * shape["sp"] > 1:
            yield from edition(3, *_every_kind(name, shape, released))
        yield from edition(3, *_uneven_sequences(name, shape), *_looking_ahead(name, shape))


def _released(name: str, shape: dict[str, int]) -> Iterator[Family]:
    """Yield the basic families for the mesh ``shape`` (masks, documents, micro-batches), named ``name`` + suffix."""

    def batch_family(suffix: str, quick: bool, reduction: str = "mean", dtypes: str = "fp32", probe: str | None = None,
             **contents: Any) -> Family:  # fmt: skip
        batch = BatchContents(**contents)
        return family(f"{name}{suffix}", "fp32" * quick, dtypes, dtypes, tokens=(4, 12), width=5, scale=2.0,
                      reduction=reduction, optional=True, needs=features(batch), mesh=MeshPlacement(shape),
                      batch=batch, ignored="only_the_last" if batch.mask else None, tags=WATCHED if quick else (),
                      probe=probe, bad_id="end" if probe == "bad_target" else None)  # fmt: skip

    yield batch_family("", True, "none", "fp32 bf16")
    yield batch_family("_sum", False, "sum", mask="prompts")
    for mask in MASKS:
        yield batch_family(
            f"_{mask}", mask in MASKS[:2], dtypes="fp32 bf16" if mask == "prompts" else "fp32", mask=mask
        )
    for kind in DOCUMENTS:
        yield batch_family(f"_documents_{kind}", kind in ("at_edges", "short"), "none", documents=kind)
        yield batch_family(f"_documents_{kind}_mean", kind == "ragged", documents=kind, mask="prompts")
    for mask in ("prompts", "first_micro_batch", "last_rank"):
        yield batch_family(f"_micro_batches_{mask}", mask != "last_rank", micro_batches=2, mask=mask)
    yield batch_family("_micro_batches_1", False, micro_batches=1, mask="prompts")
    yield batch_family(
        "_micro_batches_documents", False, dtypes="fp32 bf16", micro_batches=3, documents="ragged", mask="prompts"
    )
    yield batch_family("_training", False, mask="prompts", probe="training")
    yield batch_family("_reuse", False, mask="prompts", probe="reuse")
    yield batch_family("_bad_target", False, probe="bad_target")


def _on_a_mesh(
    name: str, shape: dict[str, int], kind: str, quick: str = "fp32", standard: str = "fp32", **given: Any
) -> Family:
    """Define the family ``{name}_{kind}`` on this mesh: by default a mean over a small batch with masked prompts."""
    fields: dict[str, Any] = {"mesh": MeshPlacement(shape), "optional": True, "one_world": "quick", "reduction": "mean"}
    fields |= {"tokens": (4, 12), "width": 3, "scale": 2.0, "ignored": "only_the_last"}
    fields |= {"batch": BatchContents("prompts")} | given
    needs = frozenset({"ahead", "candidates"}.intersection(fields.get("options", ())))
    needs |= set() if "candidates" in needs else features(fields["batch"])
    return family(f"{name}_{kind}", quick, standard, needs=needs, **fields)


def _every_kind(name: str, shape: dict[str, int], released: list[Family]) -> Iterator[Family]:
    """Yield extra families for a mesh that splits the tokens: long rows, all options, no_grad, and more masks.

    Also yield copies of some ``released`` families of this mesh, to run at level quick.
    """
    of_kind = functools.partial(_on_a_mesh, name, shape)
    yield of_kind("long", standard="fp32 bf16", tokens=(4, 1100), time_limit=5, long_skips_interpreter=True)
    yield of_kind("options", standard="fp32 bf16", options=EVERYTHING | WEIGH)
    yield of_kind("evaluation", mode="no_grad")
    yield of_kind("nothing_to_learn", ignored="all")
    yield of_kind("one_token_ignored", batch=BatchContents())  # so all ranks but one keep every token
    yield of_kind("micro_batches_unmasked", ignored=None, batch=BatchContents(micro_batches=2))
    yield of_kind("micro_batches_nothing_to_learn", ignored="all", batch=BatchContents(micro_batches=2))
    yield of_kind("micro_batches_count_overflow", "fp16", "fp16", tokens=(2, 33000), width=2, scale=4.0, mode="no_grad",
                  batch=BatchContents(micro_batches=1), time_limit=10, one_world="full",
                  long_skips_interpreter=True)  # fmt: skip
    for mode in ("train", "no_grad"):  # with an odd number of rows and of positions
        together = BatchContents("prompts", "ragged", 3)
        yield of_kind(f"{mode}_all_together", tokens=(3, 7), mode=mode, batch=together, options={"temperature": 0.7})
    yield of_kind("many_documents", "bf16", "fp32 bf16", tokens=(1, 4300), batch=BatchContents(documents="many"),
                  time_limit=5, long_skips_interpreter=True)  # fmt: skip
    yield of_kind("one_row", tokens=(1, 12), batch=BatchContents(documents="short"), reduction="sum")
    yield of_kind("documents_ignore_index", batch=BatchContents("prompts", "ragged"), options={"ignore_index": -1})
    if shape["sp"] > 1:
        yield of_kind("long_prompts", batch=BatchContents("long_prompts"))
        # The labels that cross a shard's edge are too large for a 16-bit float, and then for a 16-bit integer.
        yield of_kind("wide_labels", "bf16", "bf16 fp16", tokens=(8, 4), classes=4200, batch=BatchContents())
        yield of_kind("wider_labels", tokens=(1, 4), classes=70000, targets="same", batch=BatchContents(), ignored=None)
        yield of_kind("shortest_shards", tokens=(4, 1), batch=BatchContents())
    kinds = ["sum", "last_rank", "reuse", "bad_target"]
    kinds += ["all_but_the_edges", "documents_before_edges", "documents_after_edges"] if shape["sp"] > 1 else []
    yield from also_at_quick(released, **{f"{name}_{kind}": "fp32" for kind in kinds})


def _uneven_sequences(name: str, shape: dict[str, int]) -> Iterator[Family]:
    """Yield the batches on which a mean over sequences goes wrong: some have no loss, and some span several shards."""
    of_kind = functools.partial(_on_a_mesh, name, shape, one_world=None)
    yield of_kind("empty_rows", standard="fp32 bf16", batch=BatchContents("empty_rows"), ignored="some")
    yield of_kind("long_documents", batch=BatchContents("empty_rows", "long"), ignored="some")
    together = BatchContents("empty_rows", "ragged", 2)
    yield of_kind("empty_rows_micro_batches", batch=together, ignored="some", one_world="quick")
    options = {"candidates": True, "temperature": 0.7}
    yield of_kind("candidates", batch=together, options=options, width=7, one_world="quick")


def _looking_ahead(name: str, shape: dict[str, int]) -> Iterator[Family]:
    """Yield the families in which a position predicts a label further ahead than the next."""

    def ahead(steps: int, kind: str = "", **fields: Any) -> Family:
        fields = {"width": 5} | fields | {"options": {"ahead": steps} | fields.get("options", {})}
        return _on_a_mesh(name, shape, f"ahead_{steps}{kind}", **fields)

    # Scattered ignored labels show a mask that is shifted by another distance than the labels, or at every step.
    scattered: dict[str, Any] = {"batch": BatchContents(), "ignored": "some"}
    yield ahead(2, standard="fp32 bf16", reduction="none", one_world=None, tags=WATCHED, **scattered)
    yield ahead(3, "_mean", standard="fp32 bf16", one_world=None)
    yield ahead(2, "_documents", batch=BatchContents(documents="ragged"), ignored="some", one_world=None)
    yield ahead(3, "_short_documents", batch=BatchContents(documents="short"), ignored=None, reduction="none")
    yield ahead(50, "_past_the_row", reduction="sum", tokens=(2, 6))
    yield ahead(1, **scattered)
    if shape["dp"] * shape["sp"] == 1:
        return
    yield ahead(2, "_sum", reduction="sum", options={"ignore_index": 0}, **scattered)
    yield ahead(2, "_unmasked", batch=BatchContents(), ignored=None)
    yield ahead(2, "_micro_batches", batch=BatchContents("prompts", micro_batches=2))
    yield ahead(4, "_all_together", batch=BatchContents("empty_rows", "long", 2), tokens=(3, 7))
    yield ahead(2, "_evaluation", mode="no_grad", **scattered)
    options = EVERYTHING | WEIGH | {"temperature": True, "ignore_index": -1}
    yield ahead(3, "_options", options=options, padding="few", batch=BatchContents("prompts", "ragged"))
    yield ahead(2, "_bad_target", probe="bad_target", bad_id="end", reduction="none", ignored=None)
    if shape["sp"] > 1:
        yield ahead(2, "_long_prompts", batch=BatchContents("long_prompts"))
        yield ahead(2, "_after_edges", batch=BatchContents(documents="after_edges"), ignored=None)
        yield ahead(33, "_long_rows", tokens=(2, 40), **scattered)
        # Each rank has 4 positions, so these labels lie on the next rank, on the next two, and beyond those.
        for steps in (4, 5, 9)[: 2 + (shape["sp"] > 2)]:
            yield ahead(steps, "_short_shards", tokens=(4, 4), reduction="none", one_world=None, **scattered)
        yield ahead(5, "_short_shards_mean", tokens=(4, 4), batch=BatchContents(documents="long"), one_world=None)


def features(batch: BatchContents) -> frozenset[str]:
    """Return the features that a loss must declare in ``supports`` to be given such a batch."""
    return frozenset(
        word for word, asked in (("packed", batch.documents), ("num_tokens", batch.micro_batches)) if asked
    )
