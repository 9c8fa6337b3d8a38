"""For tools that need a `setup.py`. The package is described in `pyproject.toml`."""

import setuptools

setuptools.setup()
