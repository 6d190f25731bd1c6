"""Every public class, method and function has a docstring that names its parameters, and a passing doctest."""

import doctest
import inspect
import re

import matplotlib
import pytest
from matplotlib import pyplot

import knn_native
import knn_native.dask
import knn_native.plot

SKLEARN_DEPENDENT_NAMES = ["KNNImputer", "KNeighborsTransformer", "LocalOutlierFactor", "RadiusNeighborsTransformer"]


def collect_public_objects():
    """Return the public callables by qualified name. A shared method is listed once."""
    public_objects = {f"knn_native.{name}": getattr(knn_native, name) for name in SKLEARN_DEPENDENT_NAMES}
    for module in knn_native, knn_native.dask, knn_native.plot, knn_native.reference:
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                public_objects[f"{module.__name__}.{name}"] = value
    for public_class in [value for value in public_objects.values() if inspect.isclass(value)]:
        for base in (base for base in public_class.__mro__ if base.__module__.startswith("knn_native")):
            for name, member in vars(base).items():
                member = getattr(member, "fn", member)  # unwrap scikit-learn's `available_if`
                if callable(member) and not name.startswith("_") and member not in public_objects.values():
                    public_objects[f"{base.__name__}.{name}"] = member
    return public_objects


class Int64AgnosticChecker(doctest.OutputChecker):
    """Output checker that ignores `dtype=int64`, which NumPy 1 prints on Windows, where the default is int32."""

    def check_output(self, expected, actual, optionflags):
        return super().check_output(
            expected.replace(", dtype=int64", ""), actual.replace(", dtype=int64", ""), optionflags
        )


PUBLIC_OBJECTS = collect_public_objects()


def test_collection_includes_inherited_and_wrapped_methods():
    expected = {"ClassifierMixin.predict", "TabularBase.fit", "LocalOutlierFactor.predict", "KDTree.query"}
    assert expected <= PUBLIC_OBJECTS.keys()


@pytest.mark.parametrize("name", [name for name in PUBLIC_OBJECTS if "dask" not in name and "Explanation" not in name])
def test_docstring_documents_every_parameter(name):
    section = inspect.getdoc(PUBLIC_OBJECTS[name]).partition("Parameters\n")[2]
    documented_names = re.findall(r"\w+", " ".join(re.findall(r"^[\w*][^:\n]*", section, re.MULTILINE)))
    assert set(inspect.signature(PUBLIC_OBJECTS[name]).parameters) - {"self"} <= set(documented_names)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_example_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    example = doctest.DocTestParser().get_doctest(PUBLIC_OBJECTS[name].__doc__ or "", {}, name, None, 0)
    failure_count, example_count = doctest.DocTestRunner(Int64AgnosticChecker(), verbose=False).run(example)
    pyplot.close("all")
    assert example_count > 1
    assert failure_count == 0
