"""JUnit XML: a test suite for each implementation, and a test for each case."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.core.wording import printable
from conformance.report import summary
from conformance.report.model import Results


def dumps(report: Results) -> str:
    root = Element("testsuites", name="conformance")
    suites = {name: SubElement(root, "testsuite", name=printable(name)) for name in report.implementations}
    for run in report.runs:
        test = SubElement(
            suites[run.implementation], "testcase", classname=printable(run.implementation), name=run.case
        )
        if failures := summary.gravest_first(run.failures):
            message = "; ".join(f"{result.check}: {result.cause}" for result in failures)
            text = "\n".join(summary.block(result, run.replay) for result in failures)
            failure = SubElement(test, "failure", message=printable(message), type=failures[0].severity or "failure")
            failure.text = printable(text)
        elif result := run.excuse:
            SubElement(test, "skipped", message=printable(f"{summary.status(result)}: {result.message}"))
    # A run that could not be made must not look green to a tool that reads only this file.
    if problems := report.problems or ([] if report.complete else ["the run is incomplete"]):
        test = SubElement(
            SubElement(root, "testsuite", name="conformance"), "testcase", classname="conformance", name="run"
        )
        SubElement(test, "error", message=printable("; ".join(problems)))
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for node in (root, *root):
        for attribute, tag in counted.items():
            node.set(attribute, str(len(list(node.iter(tag)))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
