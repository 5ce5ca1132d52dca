"""A benchmark's rows as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from conformance.losses.bench.model import PRODUCT_ROWS, Row, Work
from conformance.report import markup, terminal

SCHEMA = 1


def show(rows: Sequence[Row], out: Console) -> None:
    """Print a table of the rows of one workload, then a line for each implementation that was not measured."""
    terminal.say(out, f"\n{rows[0].work}, {rows[0].backend} on {rows[0].device}", "bold")
    measured = [row for row in rows if row.total]
    on_gpu = any(row.kernels for row in measured)
    table = Table("implementation", box=box.SIMPLE_HEAD if out.is_terminal else box.ASCII2)
    for title in (
        "forward\nms",
        "backward\nms",
        "total ms\n(quartiles)",
        *(["kernels\nms", "host\nms"] if on_gpu else []),
        "kernels over\nthe first's" if on_gpu else "time over\nthe first",
        "extra\nMiB",
        "collectives\n(bytes)",
        "launches",
        ("kernels' " if on_gpu else "")
        + ("GFLOP/s\n(of bare products)" if rows[0].work.width else "GB/s\n(of a copy)"),
    ):
        table.add_column(title, justify="right")
    for row in measured:
        table.add_row(row.implementation, *_cells(row, measured[0]))
    if measured:
        out.print(table)
        if measured[0].limit:
            terminal.say(out, f"  {_yardstick(rows[0].work)}: {measured[0].limit.median:.4g} ms", "dim")
    for row in (row for row in rows if not row.total):
        terminal.say(
            out, f"  {row.implementation}: {row.status}: {row.message}", "dim" if row.status == "unsupported" else "red"
        )


def _yardstick(work: Work) -> str:
    if not work.width:
        return "one read plus one clone of a rank's logits"
    return f"a rank's three bare products, for {min(work.tokens, PRODUCT_ROWS):,} tokens"


def _cells(row: Row, first: Row) -> list[str]:
    forward, backward, total, reference, sent = row.forward, row.backward, row.total, first.total, row.collectives
    if not (forward and backward and total and reference and sent):
        raise ValueError(f"{row.implementation} was not measured")
    speed = row.kernel_flops_per_second or row.kernel_bytes_per_second or row.flops_per_second or row.bytes_per_second
    limit = row.kernel_product_flops_per_second or row.kernel_copy_bytes_per_second
    limit = limit or row.product_flops_per_second or row.copy_bytes_per_second
    return [
        f"{forward.median:.4g}",
        f"{backward.median:.4g}",
        f"{total.median:.4g} ({total.low:.4g}-{total.high:.4g})",
        *(f"{part.median:.4g}" for part in (row.kernels, row.host) if part),
        f"{(row.kernels or total).median / (first.kernels or reference).median:.2f}",
        "-" if row.extra_bytes is None else f"{row.extra_bytes / 2**20:.1f}",
        f"{sum(sent['count'].values())} ({sum(sent['bytes'].values()):,})",
        "-" if row.launches is None else str(row.launches),
        f"{speed / 1e9:{',.0f' if speed >= 1e11 else '.3g'}} ({speed / limit:.0%})" if speed and limit else "-",
    ]


def dumps(rows: Sequence[Row], environment: dict[str, Any]) -> str:
    """Return the rows and the environment as JSON text."""
    results = [asdict(row.work) | {key: value for key, value in asdict(row).items() if key != "work"} for row in rows]
    return json.dumps({"schema": SCHEMA, "environment": environment, "results": results}, indent=1) + "\n"


def plot(rows: Sequence[Row]) -> str:
    """Return an SVG with a group of bars for each workload, each group on its own scale."""
    timed = [row for row in rows if row.total]
    return markup.render("bench.svg", groups={row.work: [r for r in timed if r.work == row.work] for row in timed})
