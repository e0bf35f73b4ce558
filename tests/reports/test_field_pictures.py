import io

import numpy as np
import pytest

import physzoo as pz
from physzoo.reports.fields import compared

LINKS = [(0, 1), (1, 2)]
DOMAINS = [
    pz.Grid((5,), (1.0,)),
    pz.Grid((4, 3), (1.0, 2.0), False),
    pz.Graph(LINKS, [[0, 1], [1, 1], [2, 1]]),
    pz.Graph(LINKS, [[0, 0], [1, 0], [1, 1]]),
]


@pytest.mark.parametrize("domain", DOMAINS)
def test_the_third_picture_is_the_error(domain):
    measured = np.random.default_rng(0).random((3, *domain.sites, 1))
    figure = compared(domain, ["$a_{ <b>"], np.arange(3.0), measured, measured + 0.25)
    assert np.allclose(figure.axes[2].collections[0].get_array(), 0.25)
    assert figure.axes[2].get_title().startswith("$a_{ <b>, error")
    if domain is DOMAINS[0]:
        figure.savefig(io.BytesIO(), format="svg")
