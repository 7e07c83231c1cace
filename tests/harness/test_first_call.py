"""The call that compiles has room on Python's stack, and leaves the collector as it was."""

import gc
import resource

import pytest
from helpers import harness


@harness
def test_deep_calls_map_no_new_memory(script):
    def descend(depth):
        return depth and descend(depth - 1)

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(2000):
            descend(500)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert script.first_call(page_faults) < 2000  # a plain call has several in each descent


@harness
def test_the_collector_is_restored_even_after_a_failure(script):
    before = gc.get_threshold()
    assert script.first_call(gc.get_threshold)[0] > before[0]
    with pytest.raises(ZeroDivisionError):
        script.first_call(lambda: 1 / 0)
    assert gc.get_threshold() == before
