# In a copy of this folder: glyphscope run -o .

datasets:
  - {name: digits, preset: mnist-5k}

recognisers:
  svm: {estimator: "my_model.py:Recogniser", penalty: 10}
  means: {command: "python train.py {train} {test} {output}", curve: false}
