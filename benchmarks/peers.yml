# The programs that our filters are compared with, in benchmarks and tests. `make .peers` installs them.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12  # the latest for which cloth-simulation-filter has a wheel
  - libpdal-core=2.10.2
  - python-pdal=3.5.5
  - pip
  - pip:
      - cloth-simulation-filter==1.1.7
      - pysmrf==1.0.2
      - sylva-rs==0.3.0
