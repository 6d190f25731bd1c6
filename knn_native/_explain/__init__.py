"""Formats the derivation of one prediction. May import `_model` and the layers below it."""
