"""Installs the top-level `common/` as `acktr.common`, clear of any `common` package a user has."""

from setuptools import find_packages, setup

setup(
    packages=sorted({*find_packages(include=["acktr", "acktr.*"]), "acktr.common"}),
    package_dir={"acktr.common": "common"},
)
