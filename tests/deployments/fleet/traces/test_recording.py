import shutil
import time

import pytest

from stopline.deployments.fleet.traces.reading import read_trace
from stopline.deployments.fleet.traces.recording import TraceRecorder
from stopline.deployments.messages import Job, PreparedPrompt
from stopline.deployments.messages.errors import StartupError

IDS = list(range(1000, 1200))


def job(token_ids=IDS, cache_seed=b"", **options):
    prompt = PreparedPrompt(token_ids=token_ids, max_tokens=99, cache_seed=cache_seed)
    return Job(id="", arrived_at=time.time(), model_identity="", prompts=[prompt], **options)


def record(path, *jobs, key=b"key"):
    recorder = TraceRecorder(str(path), "m", key)
    for each in jobs:
        recorder.record(each, 12)
    recorder.close()


def test_prompts_share_hashes_only_as_far_as_they_could_share_blocks(tmp_path):
    record(path := tmp_path / "trace", job(), job([*IDS[:130], 7, *IDS[131:]]), job(cache_seed=b"tenant"))
    record(path, job(n=2))  # as another replica would
    record(path, job(), key=b"another server's")
    trace = read_trace(path, model="m")
    first = set(trace.arrivals[0].prefix_ids)
    assert [len(first.intersection(each.prefix_ids)) for each in trace.arrivals] == [3, 2, 0, 3, 3, 0]
    assert [each.output_tokens for each in trace.arrivals] == [12, 12, 12, 6, 6, 12]
    assert (trace.block_size, trace.arrivals[0].prompt_tokens) == (64, 200)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_that_cannot_be_written_fails_the_start_and_later_only_warns(tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="trace_file: cannot write"):
        record(tmp_path / "missing" / "trace")
    (folder := tmp_path / "folder").mkdir()
    recorder, warnings = TraceRecorder(str(folder / "trace"), "m", b"key"), []
    monkeypatch.setattr("logging.Logger.warning", lambda *said: warnings.append(said[-1]))
    shutil.rmtree(folder)
    for _ in range(3):
        recorder.record(job(), 1)
    recorder.close()
    assert warnings == ["No such file or directory"]
