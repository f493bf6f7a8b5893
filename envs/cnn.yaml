# What the jobs of the recogniser `cnn` import: all of glyphscope.yaml, and PyTorch.
channels:
  - conda-forge
dependencies:
  - python =3.12
  - filelock
  - h5py
  - jinja2
  - joblib
  - matplotlib-base >=3.10
  - numba >=0.68,<0.69 # its private API is used
  - numpy >=2.2
  - openpyxl
  - pandas >=3.0
  - pillow >=11
  - platformdirs
  - pooch >=1.8
  - pyarrow >=18
  - pydantic >=2.10
  - pytorch >=2.5
  - pyyaml
  - scikit-learn >=1.6
  - scipy >=1.15
  - threadpoolctl
  - tqdm
