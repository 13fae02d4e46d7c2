"""Shows AddressSanitizer the loads and stores of generated code, which no C++ compiler has seen."""

import ctypes
import re

from pykernels._codegen import jit

_ACCESS = re.compile(
    r"^.*\b(?P<way>load|store) (?:<(?P<lanes>\d+) x )?(?P<type>\w+).*, ptr (?P<place>[^\s,]+).*$",
    re.MULTILINE,
)
_BYTES = {"half": 2, "float": 4, "double": 8, "ptr": 8, "i8": 1, "i16": 2, "i32": 4, "i64": 8}
_UNSEEN = re.compile(r"@llvm\.(masked|mem|vp)|\batomicrmw\b")


def watched(source, load, store):
    """LLVM IR that calls the function at `load` or `store`, with an address and a size, at each access."""

    def announced(access):
        function = f"inttoptr (i64 {load if access['way'] == 'load' else store} to ptr)"
        size = int(access["lanes"] or 1) * _BYTES[access["type"]]
        return f"call void {function}(ptr {access['place']}, i64 {size})\n{access[0]}"

    text, count = _ACCESS.subn(announced, source)
    assert count == len(re.findall(r"\b(?:load|store) ", source)), "an access has a form that is new here"
    assert not _UNSEEN.search(source), "an access has a form that is new here"
    return text


def watch_generated_code(monkeypatch, load, store):
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in (load, store)]
    loaded = jit._loaded
    monkeypatch.setattr(jit, "_loaded", lambda source: loaded(watched(source, *addresses)))
