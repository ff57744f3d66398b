import pytest

from cranioshape import Analysis
from cranioshape.jobs.fitting import load_fitter
from cranioshape.runtime.device import select_device
from cranioshape.schema.settings import DEFAULT_BACKBONE
from cranioshape.shape_model.study import Study
from cranioshape.trace.head_template import load_head_template


@pytest.fixture(scope="session")
def fitter():
    return load_fitter(Study(load_head_template(), DEFAULT_BACKBONE, Analysis()), select_device())
