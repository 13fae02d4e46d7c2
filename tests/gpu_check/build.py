"""Builds in place, unless the module is the one that these sources gave last time.

It goes by content, since copying a tree to the machine with the card changes every file's time.
"""

import hashlib
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.gpu_check.runner import ROOT

MODULE = Path("pykernels", "_native" + sysconfig.get_config_var("EXT_SUFFIX"))
STAMP = Path("build/gpu-check.built")


def _digest(root: Path) -> str:
    digest = hashlib.sha256()
    sources = [*root.glob("csrc/**/*"), *root.glob("build_support/*.py")]
    for path in sorted([*sources, root / "CMakeLists.txt", root / "setup.py", root / MODULE]):
        if path.is_file():
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def build(root: Path) -> str:
    stamp = root / STAMP
    if stamp.exists() and stamp.read_text() == _digest(root):
        return "already built"
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=root, check=True)
    stamp.parent.mkdir(exist_ok=True)
    stamp.write_text(_digest(root))
    return "built"


if __name__ == "__main__":
    print(build(ROOT))
