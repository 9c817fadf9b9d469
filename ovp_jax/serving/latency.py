"""Measures the latency of ONNX exports in onnxruntime."""

import time
from collections.abc import Sequence

import numpy as np

from ovp_jax.serving.onnx_model import create_session

ROUND_COUNT, CALLS_PER_ROUND = 5, 8


def measure_latencies(contents: Sequence[bytes], images: np.ndarray) -> list[float]:
    """Returns the median CPU time of each serialized model for `images`, in seconds on one thread.

    The models alternate in rounds, so that a change in the processor's clock or load affects them equally.
    """
    sessions = [create_session(content, thread_count=1) for content in contents]
    durations = np.empty((ROUND_COUNT, len(sessions), CALLS_PER_ROUND))
    for round_index, session_index, call_index in np.ndindex(durations.shape):
        start = time.thread_time()
        sessions[session_index].run(["logits"], {"images": images})
        durations[round_index, session_index, call_index] = time.thread_time() - start
    return np.median(durations, axis=(0, 2)).tolist()
