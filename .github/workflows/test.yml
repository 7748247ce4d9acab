name: Test

on:
  push:
  pull_request:
  schedule:
    - cron: "0 5 * * 1"

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", versions: lowest }
          - { os: ubuntu-latest, python: "3.11", versions: newest, lint: true }
          - { os: ubuntu-latest, python: "3.12", versions: newest }
          - { os: ubuntu-latest, python: "3.13", versions: newest }
          - { os: macos-latest, python: "3.13", versions: newest }
          - { os: windows-latest, python: "3.13", versions: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - if: matrix.versions == 'lowest'
        run: |
          python .ci/print_lowest_versions.py >"$RUNNER_TEMP/lowest.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/lowest.txt" >>"$GITHUB_ENV"
      # On macOS and Windows, the default build of torch has no CUDA.
      - if: runner.os == 'Linux'
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e ".[test,lint]"
      - if: matrix.lint
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: pytest -n auto
