"""Lists the packages, so that the top-level conf/ ships inside the wheel. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["alf_async", "alf_async.*"]), "alf_async.conf"],
    package_dir={"alf_async": "alf_async", "alf_async.conf": "conf"},
    package_data={
        "alf_async": ["py.typed"],
        "alf_async.conf": ["*.gin", "*.py"],
        "alf_async.tools.watch": ["page/*"],
    },
)
