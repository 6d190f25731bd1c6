"""`in_default_float_mode` preserves a function's arguments, method binding, metadata and picklability."""

import inspect
import pickle

import pytest

from knn_native._native import in_default_float_mode


@in_default_float_mode
def echo_arguments(first, *arguments, **options):
    """Return the arguments."""
    return first, arguments, options


class DecoratedClass:
    @in_default_float_mode
    def get_value(self, value, *, doubled=False):
        return self, 2 * value if doubled else value


def test_wrapper_forwards_arguments_and_errors():
    assert echo_arguments(1, 2, self=3) == echo_arguments.__call__(1, 2, self=3) == (1, (2,), {"self": 3})
    with pytest.raises(TypeError, match="first"):
        echo_arguments()


def test_wrapper_binds_as_method():
    instance = DecoratedClass()
    bound_method = instance.get_value
    assert (
        instance.get_value(2, doubled=True)
        == bound_method(4)
        == DecoratedClass.get_value(instance, value=4)
        == (instance, 4)
    )
    assert list(inspect.signature(bound_method).parameters) == ["value", "doubled"]


def test_wrapper_preserves_metadata():
    assert (echo_arguments.__name__, echo_arguments.__doc__, echo_arguments.__module__) == (
        "echo_arguments",
        "Return the arguments.",
        __name__,
    )


def test_wrapper_pickles_by_name():
    assert pickle.loads(pickle.dumps(echo_arguments)) is echo_arguments
    assert pickle.loads(pickle.dumps(DecoratedClass().get_value))(3)[1] == 3
