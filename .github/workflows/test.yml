# Tests each pack on each Python and host. The axes are those of the hatch matrices: see docs/adding-a-pack.md.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The version check needs the tags.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "hatch>=1.16"
      - run: hatch run check
      - run: hatch run release-check

  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        folder:
          - packages/h3-attn-chunk
          - packages/h3-block-cache
          - packages/h3-cache
          - packages/h3-residency
          - packages/h3-strict-backend
          - .
        python: ["3.11", "3.12", "3.13"]
        # A change upstream must not fail a pull request, so the newest host runs on the schedule, or by hand.
        # It gets the newest front end and comfy-aimdo too.
        host: ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name) && '["0.30", "0.33"]' || '["newest"]') }}
        include:
          - folder: .
            paths: packages/h3-common tests
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "hatch>=1.16"
      - run: hatch test --python ${{ matrix.python }} --include host=${{ matrix.host }} ${{ matrix.paths }}
        working-directory: ${{ matrix.folder }}
