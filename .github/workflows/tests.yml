name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install PyTorch without its gigabytes of CUDA libraries
        if: runner.os == 'Linux' && matrix.python != '3.15'
        run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - name: Run all tests
        if: matrix.python != '3.15'
        shell: bash
        run: |
          pip install -e ".[test]"
          pytest -n 2
          pytest -n 2 -m thorough
      - name: Run the contract suite, as the tests' PyTorch has no wheel for this Python
        if: matrix.python == '3.15'
        shell: bash
        run: |
          pip install -e . hypothesis pytest pytest-xdist
          pytest -n 2 tests/contract tests/cache
