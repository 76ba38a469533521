# Python, make and Open3D's system libraries from conda-forge; the rest from PyPI at the versions of requirements.lock.
name: opengf
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - make
  - pip
  - sel(linux): libegl
  - sel(linux): libgl
  - sel(linux): libidn2
  - sel(linux): libusb
  - pip:
      - --constraint requirements.lock
      - --editable .[dev]
