name: Metal

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup update stable
      - run: scripts/test --gpu
      - if: ${{ !cancelled() }}
        run: target/release/unipool check
