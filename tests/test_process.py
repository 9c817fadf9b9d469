from types import SimpleNamespace

from ovp_jax import process


def test_heap_trimmer_trims_once_per_buffer_reallocation(monkeypatch):
    usage, trimmed_steps = SimpleNamespace(ru_minflt=0), []
    monkeypatch.setattr(process.resource, "getrusage", lambda _: usage)
    monkeypatch.setattr(
        process, "_load_glibc", lambda: SimpleNamespace(malloc_trim=lambda _: trimmed_steps.append(step))
    )
    trimmer = process.HeapTrimmer()
    for step in range(10):
        usage.ru_minflt += 10**5  # page faults between steps are ignored
        with trimmer.monitor_step():
            if step in (0, 5) or step - 1 in trimmed_steps:  # a reallocation, or the step after a trim
                usage.ru_minflt += 10**5
    assert trimmed_steps == [0, 5]
