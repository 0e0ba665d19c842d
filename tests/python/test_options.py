"""The lists of a call's options agree: the signatures, `Options` and the operators' schema."""

import inspect

import numpy as np
import pytest

import onepass
from onepass._adapters import for_numpy
from onepass._adapters.torch_flattening import OPTIONS_SCHEMA, flattened, unflattened
from onepass._options import ARRAYS, Options
from onepass._variants import VariantSettings

PLAIN = Options._fields[:-1]
ARRAY = np.zeros(1)


@pytest.mark.parametrize(
    ("function", "arrays"), [(onepass.attention, 3), (onepass.attention_backward, 6)]
)
def test_each_keyword_arrives_under_its_name(monkeypatch, function, arrays):
    parameters = inspect.signature(function).parameters
    names = [name for name in PLAIN if name in parameters]
    assert all(parameters[name].default == Options._field_defaults[name] for name in names)

    monkeypatch.setattr(for_numpy, function.__name__, lambda q, k, v, options, *_: options)
    keywords = {name: name for name in names}
    assert function(*[ARRAY] * arrays, **keywords) == Options(**keywords)


def test_the_schema_names_each_setting_in_its_place():
    values = {name: index for index, name in enumerate(PLAIN)}
    options = Options(**values | {"window": (-2, -3)})
    names = [parameter.split()[1] for parameter in OPTIONS_SCHEMA.split(", ")]
    flat = dict(zip(names, flattened(options), strict=True))
    assert all(flat[name] == values[name] for name in ("sinks", *PLAIN[ARRAYS + 1 :]))
    assert tuple(names[-len(VariantSettings._fields) :]) == VariantSettings._fields
    assert unflattened(list(flat.values())) == options
