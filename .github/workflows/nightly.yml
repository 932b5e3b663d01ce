name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  emulator:
    uses: ./.github/workflows/night.yml
    with:
      target: nightly
      runner: ubuntu-24.04

  # IPU_RUNNER is a repository variable: the label of a self-hosted runner. See docs/ci.md.
  hardware:
    if: ${{ vars.IPU_RUNNER != '' }}
    uses: ./.github/workflows/night.yml
    with:
      target: ipu_hw
      runner: ${{ vars.IPU_RUNNER }}
      python: ${{ vars.IPU_RUNNER_PYTHON || 'python3.11' }}
