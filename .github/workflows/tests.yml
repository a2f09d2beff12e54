name: tests

on:
  push:
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ github.event_name == 'schedule' && 'upstream' || 'tests' }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: github.event_name == 'schedule'

      - name: Run the tests
        if: github.event_name != 'schedule'
        run: |
          # The Ray test runs in a network namespace of its own.
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          bash .ci/run

      - name: Run the reproducers on the newest releases
        if: github.event_name == 'schedule'
        run: |
          pip install tox tox-uv
          .ci/simpletuner-python
          tox run -m upstream
