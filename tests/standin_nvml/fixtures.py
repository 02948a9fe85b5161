"""The fixture that tests import to get stand-in GPUs."""

import functools
import tempfile

import pytest

import standin_nvml


@functools.cache
def _library(base_folder, **version):
    return standin_nvml.build(tempfile.mkdtemp("nvml", dir=base_folder), **version)


@pytest.fixture(name="gpus")
def gpus_fixture(tmp_path, tmp_path_factory):
    """gpus(settings, ...) gives the variables for a machine with one GPU for each dict."""

    def variables(*settings, **version):
        library = _library(tmp_path_factory.getbasetemp(), **version)
        return standin_nvml.environment(library, tmp_path / "nvml.log", settings)

    return variables
