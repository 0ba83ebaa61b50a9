import itertools
import json
import shutil

import pytest
from support import DDP_RUNS, FIXTURES

from torchshim import DDPLoggingData, ddp
from torchshim.ddp.reading.history import History
from torchshim.ddp.reading.recordings import Recording
from torchshim.ddp.reading.stack_dumps import read_stack_dump

MAPS, LOG = (
    DDP_RUNS / "slow_forward" / "rank1.jsonl",
    DDP_RUNS / "log_detail_slow_forward" / "rank1.log",
)
RECORDED = FIXTURES / "format-2-recorder" / "finished" / "rank0.jsonl"
PLAIN = FIXTURES / "format-3-recorder" / "finished" / "rank1.jsonl"


def read_as(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ddp.read(folder / name)


def test_snapshot_fields():
    raw = json.loads(MAPS.read_text().splitlines()[-1])
    data = DDPLoggingData.from_dict(raw)
    data.strs_map["nccl_debug"] = "WARN"
    snap = ddp.Snapshot(data)
    assert (snap.rank, snap.dtypes, snap.bucket_sizes, snap.device_ids) == (
        1,
        ["float32"],
        [26128],
        [],
    )
    assert snap.forward_time == raw["ints_map"]["forward_compute_time"] / 1e9
    assert snap.forward_start_ns == raw["ints_map"]["forward_compute_time_start"] > 2**53
    assert (
        snap.rebuilt_per_bucket_param_indices == [[5, 4, 3, 2, 1, 0]]
        and snap.find_unused_parameters is False
    )
    assert snap.master_addr is snap.output_device is snap.comm_hook is None
    assert snap.extra == {"nccl_debug": "WARN"} and snap.data == data
    failed = ddp.read(DDP_RUNS / "unused_error")[1]
    assert failed.has_error and failed.comm_time is failed.comm_end_ns is None


@pytest.mark.parametrize("source", [MAPS, LOG, RECORDED, PLAIN])
def test_how_a_file_was_saved_changes_nothing(tmp_path, source):
    text, expected = source.read_text(), ddp.read(source)
    cut = text.splitlines()[-5 if source is LOG else -1][: 95 if source in (MAPS, LOG) else 40]
    for variant in (
        text.replace("\n", "\r\n"),
        "\ufeff" + text,
        "\n" + text.replace("\n", "\n\n"),
        text + cut,
        text.rstrip(),
        text.replace("\n", "\t\n"),
        text.replace("\n", "\xa0\n"),
    ):
        assert read_as(tmp_path, source.name, variant) == expected
        assert ddp.summarize(ddp.read(tmp_path)) == ddp.summarize(expected)


@pytest.mark.parametrize("source", [RECORDED, PLAIN])
def test_a_recording_that_another_json_writer_has_saved(tmp_path, source):
    lines = (
        json.dumps(json.loads(line), sort_keys=True) for line in source.read_text().splitlines()
    )
    found, expected = read_as(tmp_path, source.name, "\n".join(lines)), ddp.read(source)
    assert ddp.diagnose(found) == ddp.diagnose(expected)
    assert found == expected and ddp.summarize(found) == ddp.summarize(expected)


@pytest.mark.parametrize("name", ["rank0.JSONL", "rank0.json", "host0.ndjson", "host0.jsonl"])
def test_a_recording_is_found_in_a_folder_under_another_name(tmp_path, name):
    shutil.copy(RECORDED.with_stem("rank1"), tmp_path)
    shutil.copy(LOG, tmp_path)
    records = map(json.loads, RECORDED.read_text().splitlines())
    (tmp_path / name).write_text("".join(json.dumps(r, sort_keys=True) + "\n" for r in records))
    assert ddp.read(tmp_path) == ddp.read(RECORDED.parent)


@pytest.mark.parametrize("source", [RECORDED, FIXTURES / "format-1" / "run" / "rank1.jsonl"])
@pytest.mark.parametrize("name", ["earlier.jsonl", "snapshot.jsonl"])
@pytest.mark.parametrize("lines", [5, None])
def test_a_copy_of_a_recording_changes_nothing(tmp_path, source, name, lines):
    run = shutil.copytree(source.parent, tmp_path / "run")
    (run / name).write_text("".join(source.read_text().splitlines(keepends=True)[:lines]))
    found, expected = ddp.read(run), ddp.read(source.parent)
    assert len(found) == len(expected) and ddp.summarize(found) == ddp.summarize(expected)


def test_copies_of_a_recording_that_went_on_differently_are_both_read(tmp_path):
    for name, later in [("a", "format-2-recorder/hung"), ("b", "format-1/run")]:
        text = RECORDED.read_text() + (FIXTURES / later / "rank0.jsonl").read_text()
        (tmp_path / f"{name}.jsonl").write_text(text)
    assert len({snapshot.run for snapshot in ddp.read(tmp_path)}) == 3


@pytest.mark.parametrize("source", [MAPS, LOG])
@pytest.mark.parametrize("name", ["all", "together"])
@pytest.mark.parametrize("share", [1, 0.7])
def test_a_copy_of_a_dump_or_log_changes_nothing(tmp_path, source, name, share):
    run = shutil.copytree(source.parent, tmp_path / "run")
    files = [path.read_text().splitlines(keepends=True) for path in sorted(run.iterdir())]
    joined = "".join(line for lines in files for line in lines)
    (run / f"{name}{source.suffix}").write_text(joined[: int(len(joined) * share)])
    found, expected = ddp.read(run), ddp.read(source.parent)
    assert len(found) == len(expected) and ddp.summarize(found) == ddp.summarize(expected)


def test_equal_dumps_and_restarts_are_no_copies(tmp_path):
    setup, *timed = ddp.read(LOG)
    files = [[setup, *timed[:2]], [setup, *timed[2:4]], [setup], [timed[5]], [timed[5]]]
    for number, snapshots in enumerate(files):
        lines = (json.dumps(snapshot.to_dict()) + "\n" for snapshot in snapshots)
        (tmp_path / f"{number}.jsonl").write_text("".join(lines))
    found = [snapshot.to_dict() for snapshot in ddp.read(tmp_path)]
    assert found == [snapshot.to_dict() for snapshots in files for snapshot in snapshots]


def test_hidden_folders_are_read_only_when_named(tmp_path):
    run = shutil.copytree(MAPS.parent, tmp_path / ".runs" / "run")
    shutil.copytree(MAPS.parent, run / ".ipynb_checkpoints")
    (run / ".vscode").mkdir()
    (run / ".vscode" / "settings.json").write_text("// not JSON\n{}")
    assert ddp.read(run) == ddp.read(tmp_path / ".runs") == ddp.read(MAPS.parent)


@pytest.mark.parametrize(
    "content, found",
    [
        ("```json\n{}\n```", "'```json'"),
        ("{\n'rank': 0}", "\"'rank': 0}\""),
        ("{}\n".encode("utf-16"), r"'\ufffd\ufffd{\x00}"),
        ('{\n"rank": 0', "the end of the line"),
    ],
)
def test_broken_json_is_quoted(tmp_path, content, found):
    with pytest.raises(ValueError, match="must be plain JSON in UTF-8") as caught:
        read_as(tmp_path, "a.json", content)
    assert f" at {found}" in str(caught.value)


@pytest.mark.parametrize("line", ["new_setting: ", "new_setting:"])
def test_a_setting_without_a_value(tmp_path, line):
    text = LOG.read_text().replace("dtypes:", f"{line}\ndtypes:")
    assert read_as(tmp_path, LOG.name, text)[0].extra == {"new_setting": ""}


def test_a_log_with_a_terminals_codes(tmp_path):
    text = "".join(f"\x1b[?25l{line}\x1b[0K\n" for line in LOG.read_text().splitlines())
    assert read_as(tmp_path, LOG.name, text) == ddp.read(LOG)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n", "\n\n"])
def test_how_a_stack_dump_was_saved_changes_nothing(tmp_path, line_end):
    (source,) = (FIXTURES / "format-2-recorder" / "hung").glob("*.stacks")
    (saved := tmp_path / source.name).write_text(line_end.join(source.read_text().splitlines()))
    read_stack_dump(saved, history := History(0))
    functions = [frame.function for frame in history.signal_stack]
    assert functions == ["pause", "go_wrong", "train", "main", "<module>"]
    assert history.was_signalled and not history.was_frozen


def test_a_recording_without_its_first_line_is_refused(tmp_path):
    with pytest.raises(ValueError, match="rank0.jsonl:1: the first line of this recording"):
        read_as(tmp_path, RECORDED.name, RECORDED.read_text().partition("\n")[2])


def test_json_dumps(tmp_path):
    expected = ddp.read(MAPS)
    flat = [snapshot.to_dict() for snapshot in expected]
    assert (
        read_as(tmp_path, "a.jsonl", "\n".join(json.dumps({**r, "loss": 0.5}) for r in flat))
        == expected
    )
    assert read_as(tmp_path, "b.json", json.dumps(flat, indent=2)) == expected
    assert (
        read_as(tmp_path, "c.json", json.dumps({"1": expected[-1].data.to_dict()})) == expected[-1:]
    )


@pytest.mark.parametrize(
    "prefix",
    ["[default{}]:", "{}: ", "2026-12-25T10:42:48.03Z worker-{} | ", "\x1b[36m(pid={})\x1b[0m "],
)
def test_logs_mixed_by_a_launcher(tmp_path, prefix):
    logs = [LOG.with_name(f"rank{rank}.log").read_text().splitlines() for rank in (0, 1)]
    lines = [[prefix.format(rank) + line for line in log] for rank, log in enumerate(logs)]
    other = itertools.cycle(["epoch: 3", "rank: fine", "caf\udce9 100%|##|"])
    mixed = "\n".join(itertools.chain(*zip(*lines, other, strict=False))) + "\n"
    found = read_as(tmp_path, "slurm-1.out", mixed.encode(errors="surrogateescape"))
    assert sorted(found, key=lambda snapshot: snapshot.rank) == ddp.read(LOG.parent)


def test_a_prefix_that_changes_on_every_line(tmp_path):
    numbered = "".join(f"{n} {line}\n" for n, line in enumerate(LOG.read_text().splitlines()))
    last, expected = read_as(tmp_path, "a.log", numbered)[-1], ddp.read(LOG)[-1]
    assert (last.bucket_cap_bytes, last.avg_forward_time) == (26214400, expected.avg_forward_time)


@pytest.mark.parametrize(
    "source, old, new, marker",
    [
        (MAPS, '"iteration": 3,', '"iteration": 3', '"iteration": 3'),
        (MAPS, '"iteration": 3,', '"iteration": "x",', '"x"'),
        (MAPS, '"iteration": 3,', f'"iteration": {2**63 - 1},', str(2**63 - 1)),
        (MAPS, '"rank": 1', '"rank": 7', '"rank": 7'),
        (MAPS, '"iteration": 10,', '"iteration": 10,,', ",,"),
        (RECORDED, '"step":[7,7,', '"step":[7,', '"step":[7,'),
        (RECORDED, '"step":[7,7,', '"step":[7,7.5,', "7.5"),
        (RECORDED, '"step":[7,7,', '"step":[7,-7,', "7,-7"),
        (RECORDED, '"step":[7,7,', '"step":[5,7,', "[5,7,"),
        (RECORDED, '"step":[7,7,', '"step":7,7,', '"step":7'),
        (RECORDED, '"step":[7,7,', '"stop":[7,7,', '"stop"'),
        (RECORDED, '"sample":[2,9,', '"sample":[8,9,', "[8,9,"),
        (RECORDED, '"done":40', '"done":"x"', '"x"'),
        (PLAIN, '"lines":[', '"lines":[1,', '"lines"'),
        (PLAIN, '"lines":[', '"lines":[1,-1,', '"lines"'),
        (PLAIN, '"lines":[', '"lines":[0.5,1,', '"lines"'),
        (PLAIN, '"channel":1,', '"channel":1,"ranks":[-1],', '"channel"'),
        (PLAIN, '"collectives":[', '"collectives":[[1],', '"collectives":'),
        (PLAIN, '"where":[[', '"where":[[7,', "[[7,"),
        (PLAIN, '"of":', '"of":7', '"of"'),
        (LOG, "time: 54913954", "time: 549x", "549x"),
        (LOG, " Avg forward compute time: 51410559 \n", "", "before iteration 1]"),
    ],
)
def test_damage_is_named_by_file_and_line(tmp_path, source, old, new, marker):
    content = source.read_text().replace(old, new)
    line = 1 + content[: content.index(marker)].count("\n")
    with pytest.raises(ValueError, match=f"{source.name}:{line}: "):
        read_as(tmp_path, source.name, content)


def test_a_folder_may_hold_other_files_and_restarts(tmp_path):
    for rank in (0, 1):
        parts = (DDP_RUNS / name / f"rank{rank}.jsonl" for name in ("slow_forward", "healthy"))
        (tmp_path / f"rank{rank}.jsonl").write_text("".join(part.read_text() for part in parts))
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    assert [
        (f.kind, f.run) for f in ddp.diagnose(ddp.read(tmp_path, tmp_path / "rank0.jsonl"))
    ] == [("straggler", "1")]
    with pytest.raises(ValueError, match="not a DDP logging record"):
        ddp.read(tmp_path / "config.json")
    for nothing in ([], [""]):
        with pytest.raises(ValueError, match="at least one file"):
            ddp.read(*nothing)
    with pytest.raises(ValueError, match="upgrade torchshim"):
        read_as(tmp_path, "new.jsonl", '{"version": 4, "ints_map": {"rank": 0}}\n')


def test_a_ring_that_is_deleted_during_the_reading_still_counts(tmp_path, monkeypatch):
    """As when its rank ends just after its file has been read to the end."""
    folder = shutil.copytree(FIXTURES / "format-3-recorder" / "aborted", tmp_path / "run")
    (ring,), snapshots = folder.glob("*.collectives"), Recording.snapshots

    def delete_the_ring_first(recording, thinned):
        if recording._history.global_rank == 1:
            ring.unlink()
        return snapshots(recording, thinned)

    monkeypatch.setattr(Recording, "snapshots", delete_the_ring_first)
    (finding,) = ddp.diagnose(ddp.read(folder))
    assert not ring.exists() and (finding.kind, finding.line) == ("collective_mismatch", 26)
