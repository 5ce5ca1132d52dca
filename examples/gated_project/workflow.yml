# Copy to .github/workflows/ in a project that has xent-conformance among its test dependencies.
name: cross-entropy

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  conformance:
    # For GPUs, use your own runner here and add --require-gpus N below.
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install ".[test]"
      - run: >-
          conformance check test_my_loss.py --level quick --world-sizes 2 --baseline xent-baseline.toml
          --markdown "$GITHUB_STEP_SUMMARY" --html report/index.html --json report/report.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: conformance-report
          path: report
