name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    # The oldest with g++ 11, since a wheel needs a glibc that is no older than its builder's.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m tools.wheels
      - uses: actions/upload-artifact@v4
        with:
          name: python-${{ matrix.python }}
          path: dist
