datasets:
  - {name: digits, preset: mnist-5k}

classifiers:
  train_per_class: 100
  test_per_class: 50
  models:
    # Any class with scikit-learn's fit and predict. Lists are tuned by cross-validation.
    forest: {estimator: sklearn.ensemble.ExtraTreesClassifier, n_estimators: 50, max_depth: [4, 16]}
    linear_svm: null
    polynomial_svm: null
