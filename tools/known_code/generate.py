"""Adds to the tables by which the decompiler recognises torch's own scripted layers and functions.

    python tools/known_code/generate.py WORK PYTHON...

Each PYTHON has one release of torch, which scripts sample layers into a folder below WORK. A folder
that is there from an earlier run is used again. Run this script with the newest supported torch.
The tables keep what they hold. To start afresh, replace the text of each with `{}`.
"""

import collections
import json
import pathlib
import subprocess
import sys

from samples import ROWS, all_calls

import torchshim
from torchshim.migrate.decompile.ir_reader import plain_name
from torchshim.migrate.decompile.stock import known_code
from torchshim.migrate.decompile.stock.constructors import build, shortest_call
from torchshim.migrate.decompile.stock.fingerprints import Fingerprints
from torchshim.migrate.decompile.stock.terms import Mismatch, is_literal

Sample = collections.namedtuple("Sample", "code layer stock")

# Each is (names, flag, first release, last release). In those releases the code computes something
# different from today's. If a flag is named, that holds only for layers that have it set.
CHANGES = [
    # Other ranks of input counted as a batch.
    ("Dropout2d dropout2d", "", (1, 11), (1, 11)),
    ("Dropout3d dropout3d", "", (1, 0), (1, 10)),
    # A 2D input lost its last bag.
    ("EmbeddingBag", "include_last_offset", (1, 0), (2, 9)),
    ("embedding_bag", "", (1, 0), (2, 9)),
    # The fused kernel ran less often. It reads a float mask as flags, and gives zeros for padding.
    ("TransformerEncoderLayer", "batch_first", (1, 0), (2, 0)),
    ("TransformerEncoder", "encoder_layer.batch_first", (1, 0), (2, 0)),
]


def release_of(name):
    return tuple(map(int, name.split(".")))


def has_changed(name, folder, arguments):
    return any(
        name in names.split() and first <= release_of(folder.name) <= last
        for names, flag, first, last in CHANGES
        if not flag or arguments.get(flag)
    )


def script_samples(python, work):
    asked = [python, "-c", "import torch; print(*torch.__version__.split('.')[:2], sep='.')"]
    folder = work / subprocess.check_output(asked, text=True).strip()
    folder.mkdir(parents=True, exist_ok=True)
    missing = {k: v for k, v in all_calls().items() if not (folder / f"{k}.json").exists()}
    command = [python, pathlib.Path(__file__).with_name("script_samples.py"), folder]
    subprocess.run(command, input=json.dumps(missing), text=True, check=True)


def layer_of(call):
    arguments = call["arguments"].items()
    settings = {key: layer_of(each) if isinstance(each, dict) else each for key, each in arguments}
    return shortest_call(call["name"], settings)


def read_samples(archive):
    """The archive's samples, in groups whose code differs only in its constants."""
    try:
        holder = torchshim.load(archive)
    except torchshim.TorchError:
        print(f"  left out: {archive.stem}, which today's libtorch cannot load")
        return []
    fingerprints, groups = Fingerprints(), collections.defaultdict(list)
    for index, call in enumerate(json.loads(archive.with_suffix(".json").read_text())):
        code, layer = fingerprints.layer(holder[f"sample{index}"].type), layer_of(call)
        if not has_changed(layer.name, archive.parent, dict(known_code.flat_arguments(layer))):
            groups[code.structure].append(Sample(code, layer, build(layer)))
    return groups.values()


def attributes(stock):
    for path, module in stock.named_modules():
        for key, value in vars(module).items():
            if is_literal(value) and key != "training":
                yield f"{path}.{key}".lstrip(".")


def varies(values):
    return len(set(map(repr, values))) > 1


def templates(group):
    """For each constant that varies among the samples, finds the attribute that it holds."""
    names = [*attributes(group[0].stock), *known_code.DERIVED]
    slots = {}
    for index, constants in enumerate(zip(*(each.code.constants for each in group), strict=True)):
        if not varies(constants):
            continue
        pairs = list(zip(constants, (each.stock for each in group), strict=True))
        fitting = (name for name in names if all(known_code.holds(*pair, name) for pair in pairs))
        if (name := next(fitting, None)) is None:
            # No attribute holds this constant, so each of its values gets its own template.
            parts = collections.defaultdict(list)
            for constant, sample in zip(constants, group, strict=True):
                parts[repr(constant)].append(sample)
            for part in parts.values():
                yield from templates(part)
            return
        slots[index] = name
    given = [dict(known_code.flat_arguments(each.layer)) for each in group]
    keys = sorted({key for each in given for key in each})
    varied = [key for key in keys if varies(each.get(key) for each in given)]
    free = [key for key in varied if not key.startswith(tuple(f"{each}." for each in varied))]
    if len(group) < ROWS:
        print(f"  only for these settings: {group[0].layer}"[:300])
    indices = {name: [i for i in slots if slots[i] == name] for name in sorted(set(slots.values()))}
    digest = known_code.fixed_digest(group[0].code, group[0].layer, slots, free)
    yield {"free": free, "slots": indices}, digest


def spans(digests):
    """Maps each digest to the first and the last release that give it."""
    ordered = {key: sorted(found, key=release_of) for key, found in digests.items()}
    return {key: "-".join(dict.fromkeys((found[0], found[-1]))) for key, found in ordered.items()}


def releases_in(spanned):
    return {key: span.split("-") for key, span in spanned.items()}


def write_layers(folders):
    table = collections.defaultdict(lambda: collections.defaultdict(dict))
    for name, known in json.loads(known_code.LAYERS.read_text()).items():
        for template in known:
            digests = releases_in(template.pop("digests"))
            table[name][json.dumps(template)] = digests
    for folder in folders:
        print("torch", folder.name)
        for archive in sorted(folder.glob("*.pt")):
            for group in read_samples(archive):
                for template, digest in templates(group):
                    digests = table[archive.stem][json.dumps(template)]
                    digests.setdefault(digest, []).append(folder.name)
    entries = []
    for name, found in sorted(table.items()):
        lines = (json.dumps(json.loads(key) | {"digests": spans(found[key])}) for key in found)
        entries.append(f'"{name}": [\n  ' + ",\n  ".join(lines) + "\n]")
    known_code.LAYERS.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def write_functions(folders):
    known = json.loads(known_code.FUNCTIONS.read_text())
    table = collections.defaultdict(dict, {name: releases_in(each) for name, each in known.items()})
    for folder in folders:
        fingerprints = Fingerprints()
        for archive in sorted((folder / "functions").iterdir()):
            name = plain_name(archive.name.rpartition("-")[0])
            if has_changed(name.rpartition(".")[2], folder, {}):
                continue
            try:
                (function,) = torchshim.load(archive).type.functions
                digest = fingerprints.named_function(name, function, is_saved_alone=True)
            except (torchshim.TorchError, Mismatch):
                print(f"  left out: {name} of torch {folder.name}")
            else:
                table[name].setdefault(digest, []).append(folder.name)
    entries = (f'"{name}": {json.dumps(spans(table[name]))}' for name in sorted(table))
    known_code.FUNCTIONS.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    work = pathlib.Path(sys.argv[1])
    for python in sys.argv[2:]:
        script_samples(python, work)
    releases = sorted(work.iterdir(), key=lambda folder: release_of(folder.name))
    write_layers(releases)
    write_functions(releases)
