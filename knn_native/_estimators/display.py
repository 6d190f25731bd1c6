"""An estimator's text and HTML representations."""

from collections.abc import Mapping

from knn_native._utils.text import format_count
from knn_native._validation.parameters import is_auto

MAX_VALUE_LENGTH = 200  # characters


def _format_value(value: object) -> str:
    """A long value, such as a list of a thousand weights, is truncated in the middle."""
    text = repr(value)
    half_length = MAX_VALUE_LENGTH // 2
    return f"{text[:half_length]} ... {text[-half_length:]}" if len(text) > MAX_VALUE_LENGTH else text


def _find_changed_names(parameters: Mapping[str, object], defaults: Mapping[str, object]) -> list[str]:
    return [name for name, value in parameters.items() if repr(value) != repr(defaults[name])]


def format_call(class_name: str, parameters: Mapping[str, object], defaults: Mapping[str, object]) -> str:
    arguments = (f"{name}={_format_value(parameters[name])}" for name in _find_changed_names(parameters, defaults))
    return f"{class_name}({', '.join(arguments)})"


def _format_status(estimator: object) -> str:
    row_count = getattr(estimator, "n_samples_fit_", None)
    if row_count is None:
        return "Not fitted."
    features = format_count(getattr(estimator, "n_features_in_", 0), "feature")
    status = f"Fitted on {format_count(row_count, 'row')} of {features}."
    if is_auto(getattr(estimator, "n_neighbors", None)) and hasattr(estimator, "n_neighbors_"):
        status += f" Tuning chose k = {getattr(estimator, 'n_neighbors_', None)}."
    return status


def format_html(estimator: object, parameters: Mapping[str, object], defaults: Mapping[str, object]) -> str:
    """Return a collapsible box with the estimator's call, status and parameters. Non-default ones are in bold."""
    from html import escape

    changed_names = _find_changed_names(parameters, defaults)
    rows = "".join(
        f'<tr style="font-weight: {"bold" if name in changed_names else "normal"}">'
        f'<td>{name}</td><td style="text-align: left"><code>{escape(_format_value(value))}</code></td></tr>'
        for name, value in parameters.items()
    )
    # The CSS classes stop a notebook from rendering dollar signs as mathematics.
    return (
        '<details class="tex2jax_ignore mathjax_ignore" style="border: 1px solid gray; border-radius: 4px; '
        f'padding: 0.5em; width: fit-content"><summary><code>{escape(repr(estimator))}</code><br>'
        f"{_format_status(estimator)}</summary><table>{rows}</table></details>"
    )
