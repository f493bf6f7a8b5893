# QMNIST's 402,953 digits with their writers: the largest public stand-in for the first paper's set.

datasets:
  - {name: nist, preset: qmnist, fit: stretch}

analyses: [error_law, distances, outliers, inpainting, forecast, suspects, leakage, shape]
