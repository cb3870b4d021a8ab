# Python, and annoy, which has no wheels. uv or pip then adds mnnlab and the other libraries, since
# conda-forge lags behind their releases.
name: mnnlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - python-annoy
