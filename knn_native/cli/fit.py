"""The `fit` command: fits on every row and saves the model."""

import os
from argparse import Namespace
from contextlib import ExitStack

import numpy as np

from knn_native._io.files import is_descriptor_path
from knn_native.cli.models import describe_model, get_schema
from knn_native.cli.notices import add_notice
from knn_native.cli.output import is_same_file
from knn_native.cli.terminal import open_progress_bar
from knn_native.cli.training import TrainingData


def run_command(options: Namespace, stack: ExitStack) -> None:
    output_path = options.output
    if is_same_file(output_path, options.data):
        raise ValueError(f"-o {output_path} would overwrite the data")
    if is_descriptor_path(output_path) and os.path.isfile(output_path) and os.path.getsize(output_path):
        raise ValueError(f"-o {output_path} is a non-empty file, and a model cannot be appended to it")
    training = TrainingData(options, stack)
    with open_progress_bar("Fitting") as (report_progress,):
        model = training.fit_model(np.arange(len(training.y)), report_progress)
    training.report_values(get_schema(model))
    model.save(output_path, index=options.index)
    add_notice(f"Saved {output_path}: {training.target.task} on {len(training.y):,} rows, {describe_model(model)}.")
