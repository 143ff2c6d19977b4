name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # .ci/run needs micromamba and nvcc, and no GPU.
      - uses: mamba-org/setup-micromamba@v2
        id: cuda
        with:
          environment-name: cuda
          create-args: cuda-nvcc-impl=13.0
      - run: .ci/run
        env:
          CUDA_HOME: ${{ steps.cuda.outputs.environment-path }}
