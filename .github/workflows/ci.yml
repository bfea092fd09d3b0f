# Linted with actionlint, but not yet run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # new releases of our dependencies arrive without a commit

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu # the runners have no GPU, and little disk for CUDA's libraries

jobs:
  checks:
    runs-on: ubuntu-latest
    # Debian has Chromium as an ordinary package, and Ubuntu only as a snap.
    container:
      image: python:3.11-bookworm
      options: --init # reaps the orphans that the tests of shutting down wait for
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the installation's check clones it
          persist-credentials: false
      - name: Install PyTorch without CUDA
        run: |
          git config --global --add safe.directory '*'
          python -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --python .venv torch==2.13.0
      - run: .ci/run

  versions:
    strategy:
      fail-fast: false
      matrix:
        end: [oldest, newest]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make test-${{ matrix.end }}
