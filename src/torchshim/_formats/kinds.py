"""The kinds of file that are found where a TorchScript archive is expected."""

import enum

FETCH_AGAIN = "copy or download it again"
FETCH_FROM_LFS = "run `git lfs pull` to fetch it"
SAVE_WITH_OLD_TORCH = "load it with torch 1.x and save it again"
CONVERT_FLATBUFFER = (
    "convert it with `torchshim.compat.save(torch.jit.jit_module_from_flatbuffer(FILE), NEW_FILE)`"
)
OPEN_PACKAGE = "`torch.package.PackageImporter(FILE).load_pickle(PACKAGE, RESOURCE)`"


class Kind(enum.Enum):
    """Each value completes a sentence about the file."""

    TORCHSCRIPT = "is a TorchScript archive"
    OLD_TORCHSCRIPT = "is an archive from before torch 1.3"
    FLATBUFFER = "is a mobile flatbuffer"
    CHECKPOINT = "is a torch.save file, such as a state dict, and holds no TorchScript code"
    PACKAGE = "is a torch.package file, not a TorchScript archive"
    PT2 = "is a torch.export program (.pt2), not TorchScript"
    ONNX = "looks like an ONNX model"
    SAFETENSORS = "is a safetensors file, which holds weights but no code"
    LFS_POINTER = "is a Git LFS pointer, not the model"
    EMPTY = "is empty"
    CUT_ZIP = "is cut off or damaged, as its zip index is missing"
    INCOMPLETE = "is damaged, as torch's writer began it but records are missing"
    REZIPPED = "is damaged, as it was zipped again without the folder around its records"
    ZIP = "is a zip file, but not a TorchScript archive"
    TAR = "is a tar file"
    GZIP = "is compressed with gzip"
    BZIP2 = "is compressed with bzip2"
    XZ = "is compressed with xz"
    PICKLE = "is a Python pickle, not a TorchScript archive"
    WEB_PAGE = "is a web page, not the model"
    UNKNOWN = "is not a TorchScript archive"
