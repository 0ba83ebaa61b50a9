"""Describes the cffi extension: a function pointer for each declaration in torchshim.h.

The extension links neither torch nor the shim. `open_shim` fills the pointers at run time, and
cffi calls them as ordinary functions.
"""

import re
from pathlib import Path

from cffi import FFI

header = (Path(__file__).parent / "csrc" / "torchshim.h").read_text(encoding="utf-8")
declarations = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
declarations = re.sub(r"^#.*", "", declarations, flags=re.MULTILINE)

# cffi converts an int argument several times faster than an enum.
for enum in re.findall(r"typedef enum (\w+)", declarations):
    declarations = re.sub(rf"\b{enum}(?= \w+[,)])", "int", declarations)

function = re.compile(r"^(ts_status|ts_new|ts_reply) (\w+)\(", flags=re.MULTILINE)
pointers = function.sub(r"static \1 (*\2)(", declarations)
lookups = "\n".join(
    f'  if (!(*(void **)&{name} = dlsym(shim, "{name}"))) return dlerror();'
    for _, name in function.findall(declarations)
)

builder = FFI()
builder.cdef(declarations + "const char *open_shim(const char *path);")
builder.set_source(
    "torchshim._native._ffi",
    f"""
#include <dlfcn.h>
{pointers}

/* Returns NULL, or why the shim cannot be opened. */
static const char *open_shim(const char *path) {{
  void *shim = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!shim) return dlerror();
{lookups}
  return NULL;
}}
""",
    libraries=["dl"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
)
