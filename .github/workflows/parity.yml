# One mpirun job per scenario. Each writes the job summary and uploads its JSON and HTML reports.
# Another job builds the wheel, tests it and uploads it.
name: parity

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    outputs:
      scenarios: ${{ steps.list.outputs.scenarios }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/build
      - id: list
        run: python .github/list_scenarios.py scenarios >>"$GITHUB_OUTPUT"

  wheel:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/build
      - run: scripts/wheel --check
      - uses: actions/upload-artifact@v7
        with:
          name: gradparity.whl
          path: dist/*.whl

  scenario:
    needs: build
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.build.outputs.scenarios) }}
    env:
      OMPI_MCA_pml: ob1
      OMPI_MCA_btl: self,sm
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/build
      - name: Run the scenario
        env:
          SCENARIO: ${{ matrix.path }}
          RANKS: ${{ matrix.ranks }}
        run: >
          mpirun --oversubscribe -n "$RANKS" build/bin/gradparity run "$SCENARIO" --expect
          --json report.json --html report.html --markdown report.md
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('report.md') != '' }}
        run: cat report.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.name }}
          path: |
            report.json
            report.html
