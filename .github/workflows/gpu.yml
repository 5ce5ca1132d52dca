name: GPU

# Not on pull requests: a self-hosted runner must not run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  test:
    runs-on: [self-hosted, linux]
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -e ".[test]"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: .ci/gpu report
      - name: Check the losses on several GPUs
        if: always()
        run: >-
          conformance check --require-gpus 2 --device cuda
          --markdown "$GITHUB_STEP_SUMMARY" --html report/index.html --json report/report.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: report
