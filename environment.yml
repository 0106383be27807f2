# From the checkout: conda env create -f environment.yml && conda activate xetile
name: xetile
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - .[plot]
