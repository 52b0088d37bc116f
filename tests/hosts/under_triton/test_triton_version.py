"""The backend under a stand-in for a server whose backend API it cannot use."""

import re
import subprocess
from pathlib import Path

import pytest

from host_process import python

SERVER = """
#include <string.h>
void *TRITONBACKEND_ApiVersion(unsigned *major, unsigned *minor) {
    *major = MAJOR;
    *minor = MINOR;
    return 0;
}
void *TRITONSERVER_ErrorNew(int code, const char *text) { return strdup(text); }
"""
START = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
initialise = ctypes.CDLL(sys.argv[2]).TRITONBACKEND_Initialize
initialise.restype = ctypes.c_char_p
print(initialise(None).decode())
"""


@pytest.mark.parametrize(("major", "minor"), [(1, 18), (2, 19)])
def test_another_api_is_refused_before_any_other_call(backends, tmp_path, major, minor):
    backend, server = Path(backends, "ferrule", "libtriton_ferrule.so"), tmp_path / "server.so"
    needed = subprocess.check_output(["nm", "-D", "--undefined-only", backend], text=True)
    others = [name for name in re.findall(r"TRITON\w+", needed) if f"{name}(" not in SERVER]
    traps = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in others)
    command = ["cc", "-shared", "-fPIC", f"-DMAJOR={major}", f"-DMINOR={minor}", "-xc", "-"]
    subprocess.run([*command, "-o", server], input=SERVER + traps, text=True, check=True)
    done = python(START, server, backend)
    assert done.returncode == 0, done.stderr
    assert f"has backend API {major}.{minor}, and Ferrule needs 1.19" in done.stdout
