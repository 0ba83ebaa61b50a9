"""DDP's logging maps, and the readers and rules that take them."""

import functools
import json
import shutil
from pathlib import Path

from misuse.random_calls import specimens
from support import DDP_RUNS, FIXTURES

import torchshim as ts
from torchshim import ddp

KEYS = "a", "b", "", "é\0"
INTEGERS = 0, 1, -1, 2**63 - 1, -(2**63)
FILES = (
    DDP_RUNS / "unused_error" / "rank1.jsonl",
    DDP_RUNS / "log_info_unused" / "rank1.log",
    FIXTURES / "format-2-recorder" / "hung" / "rank0.jsonl",
    FIXTURES / "format-2-recorder" / "finished" / "rank1.jsonl",
    FIXTURES / "format-3-recorder" / "finished" / "rank1.jsonl",
    FIXTURES / "format-3-recorder" / "aborted" / "rank0.jsonl",
)


@functools.cache
def real_maps():
    return [snapshot.data.to_dict() for snapshot in ddp.read(FILES[0], FILES[2])]


def edit_like_a_dict(c, data):
    """An edit happens whole or not at all."""
    expected = data.ints_map.copy()
    changes = {c.choose(*KEYS): c.choose(*INTEGERS, *INTEGERS, 2**63, None) for _ in range(3)}
    replace, removed = c.chance(0.2), c.choose(*KEYS)
    is_valid = all(value in INTEGERS for value in changes.values())
    try:
        setattr(data, "ints_map", changes) if replace else data.ints_map.update(changes)
    except (TypeError, OverflowError):
        assert not is_valid
    else:
        assert is_valid
        expected = changes if replace else expected | changes
    assert data.ints_map.pop(removed, None) == expected.pop(removed, None)
    assert len(data.ints_map) == len(expected)
    assert list(data.ints_map.copy().items()) == sorted(expected.items())


def edit_real_key(c, data):
    is_text = c.chance(0.3)
    items = c.keep(data.strs_map if is_text else data.ints_map, "map")
    items[c.choose(*items, "a")] = c.one("", "1, 2", "-", "a b") if is_text else c.one(*INTEGERS, 2)


def read(c):
    source = c.choose(*FILES)
    content = source.read_bytes()
    if c.chance(0.3):
        content = "\n".join(json.dumps(d.to_dict()) for d in c.pools["DDPLoggingData"]).encode()
    (file := Path(source.name)).write_bytes(specimens.damaged(c, content))
    c.call(ddp.read, c.one(file, [file]))


def with_other_value(c, content):
    """One value in one line is replaced, and the line is still JSON."""
    lines = content.splitlines() or [b"[0]"]
    number = c.random.randrange(len(lines))
    holder = record = json.loads(lines[number]) if lines[number].strip() else [0]
    while True:
        key = c.choose(*(holder if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], (dict, list)) and holder[key] and c.chance(0.8)):
            break
        holder = holder[key]
    holder[key] = c.one(*INTEGERS, 2, 7, "", None, [])
    lines[number] = json.dumps(record, default=repr).encode()
    return b"\n".join([*lines, b""])


def read_run(c):
    """A recorder's folder of format 3. An aborted rank has left its ring of collectives."""
    shutil.rmtree(folder := Path("run"), ignore_errors=True)
    run = c.choose("aborted", "aborted", "aborted", "finished")
    shutil.copytree(FIXTURES / "format-3-recorder" / run, folder)
    files = sorted(folder.iterdir())
    file = c.choose(*files, *folder.glob("*.collectives"))
    if c.chance(0.1):
        file.unlink()
    else:
        file.write_bytes(c.choose(specimens.damaged, with_other_value)(c, file.read_bytes()))
    if (records := c.call(ddp.read, folder)) is not None:
        for judging in (ddp.diagnose, ddp.summarize):
            assert c.call(judging, records) is not None, "what was read can be judged"


def judge(c):
    records = c.one([c.any("Snapshot") for _ in range(c.choose(0, 1, 4))], c.pools["Snapshot"])
    if c.chance(0.3):
        return c.call(ddp.summarize, records)
    return c.call(
        ddp.diagnose, records, **c.some(baseline=[c.pools["Snapshot"]], tolerance=[0, 0.5])
    )


def step(c):
    if c.chance(0.1):
        with c.allowing(OSError):
            c.call(c.choose(read, read_run, judge, judge), c)
        return
    c.pick(
        lambda: c.call(ts.DDPLoggingData, **c.some(strs_map=[{"a": "b"}], ints_map=[{"a": 1}])),
        lambda: c.call(ts.DDPLoggingData.from_dict, c.one(*real_maps())),
        lambda: c.call(ts.DDPLoggingData.from_torch, c.any("view")),
        *[lambda: c.apply(edit_like_a_dict, "DDPLoggingData")] * 2,
        *[lambda: c.apply(edit_real_key, "DDPLoggingData")] * 2,
        lambda: c.use("map", c.choose("__getitem__", "__delitem__", "get"), c.one("rank", *KEYS)),
        lambda: c.call(ddp.Snapshot, c.any("DDPLoggingData")),
        lambda: c.use("Snapshot", "raw", c.one("rank", *KEYS)),
        lambda: c.read("Snapshot", "data extra to_dict"),
        lambda: c.chance(0.2) and c.keep(c.call(c.open_block, c.call(ddp.usage_records)), "usage"),
        lambda: c.read("usage", "dropped __len__"),
    )
