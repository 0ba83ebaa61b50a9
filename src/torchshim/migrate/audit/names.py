"""What a file's name suggests. It is used only if the content is missing or is not a model."""

from __future__ import annotations

import re

_MODEL = re.compile(
    r"\.(bin|ckpt|distcp|jit|mar|model|onnx|pt|pt2|pth|ptl|safetensors|torchscript|ts)"
    r"(\.(tar|gz|bz2|xz|zip))*$",
    re.IGNORECASE,
)
_WITHOUT_TORCHSCRIPT = {
    "images": "avif bmp dcm dds eps exr gif hdr heic ico jpe?g nii p[gp]m png psd svg tga tiff? "
    "webp",
    "sound": "aac aiff? flac m4a midi? mp3 ogg opus pcm sph wav wma",
    "video": "avi flv m4v mkv mov mp4 mpe?g webm wmv",
    "meshes": "blend dae fbx glb gltf las laz obj pcd ply stl usd[acz]?",
    "fonts": "eot otf tt[cf] woff2?",
    "documents": "docx? epub od[pst] pdf pptx? xlsx?",
    "text": "arpa css csv html? js jsonl? log md rst tiktoken toml tsv txt vocab xml ya?ml",
    "data": r"arrow avro bag db fa(sta)? feather h5(ad)? hdf5? l?mdb mat nc np[yz] orc parquet "
    r"pdb sdf sqlite3? tfevents\.[^/]* tfrecords? (ext)?xyz",
    "other runtimes' models": "caffemodel engine gguf keras mlmodel msgpack pb tflite",
    "native code": r"a dll dylib exe lib so(\.\d+)* wasm",
}
_OTHER_FORMAT = re.compile(
    rf"\.({'|'.join(' '.join(_WITHOUT_TORCHSCRIPT.values()).split())})(\.(gz|bz2|xz|zst))?$",
    re.IGNORECASE,
)
_EMPTY_ON_PURPOSE = re.compile(
    r"\.(py[iw]?|lock|log|md|rst|txt|keep|gitkeep|gitignore)$"
    r"|(^|/)(py\.typed$|_SUCCESS$|REQUESTED$|\.no_exist/)"
)


def is_named_like_a_model(path: str) -> bool:
    return _MODEL.search(path) is not None


def is_named_like_another_format(path: str) -> bool:
    """Archives go by any name, so only a suffix that is known for something else rules one out."""
    return _OTHER_FORMAT.search(path) is not None


def is_often_empty(path: str) -> bool:
    """Any other empty file is taken for a failed download."""
    return _EMPTY_ON_PURPOSE.search(path) is not None
