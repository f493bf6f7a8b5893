# The default study, which needs no network. docs/settings.md explains every setting.

datasets:
  - {name: digits, preset: mnist-5k}
  - {name: letters, preset: fonts}

fractions: [0.001, 0.01, 0.1, 1.0]
seeds: [0, 1, 2]
k: 20
