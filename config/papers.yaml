# Both papers on public data: snakemake --cores 16 --configfile config/papers.yaml

datasets:
  - {name: mnist, preset: mnist, fit: stretch}
  - {name: notmnist, preset: notmnist-small}

classifiers:
  scalings: [plain, centred, standardised, normalised]
  models:
    logistic: {C: [0.1, 0.3, 1, 3, 10, 30, 100]}
    linear_svm: {C: [0.01, 0.03, 0.1, 0.3, 1, 3, 10]}
    polynomial_svm: {C: [0.3, 1, 3, 10, 100]}
    knn: {k: [1, 3, 5, 7, 9, 11, 15, 21, 31]}
  on_whole_set: [mnist]

pca:
  components: [1, 2, 3, 5, 7, 10, 15, 20, 30, 40, 60, 100]
