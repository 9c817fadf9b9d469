import os

from ovp_jax._utils.compilation_cache import MAX_CACHE_BYTES

SCRIPT = """
import jax, numpy, pathlib
from ovp_jax.process import tune_process
tune_process()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
def double(x):
    return 2 * x
def count_cache_hits():
    jax.clear_caches()
    events.clear()
    assert jax.jit(double)(numpy.int32(3)).item() == 6
    return events.count("/jax/compilation_cache/cache_hits")
hit_counts = [count_cache_hits(), count_cache_hits()]
for _ in range(2):
    (entry,) = pathlib.Path("compiled").glob("jit_double*")
    entry.write_bytes(entry.read_bytes()[:100])
    hit_counts += [count_cache_hits(), count_cache_hits()]
print(hit_counts)
"""


def test_cache_is_bounded_and_replaces_truncated_entry(run_python, tmp_path):
    (directory := tmp_path / "compiled").mkdir()
    for index, access_time in enumerate([3000, 1000, 2000]):
        (entry := directory / f"old{index}-{'0' * 64}-cache").touch()
        os.truncate(entry, MAX_CACHE_BYTES // 2)  # a sparse file
        os.utime(entry, (access_time, index))
    (user_file := directory / "library.so").touch()
    os.utime(user_file, (0, 0))
    result = run_python("-c", SCRIPT, OVP_CACHE_DIR=str(tmp_path))
    assert result.stdout == "[0, 1, 0, 1, 0, 1]\n", result.stderr
    assert "Warning" not in result.stderr
    assert sorted(entry.name[:4] for entry in directory.glob("old*")) == ["old0", "old2"]
    assert user_file.exists()
