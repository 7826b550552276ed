import runpy
import sys

from tests.devices.cuda_platform import install

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.devices.cuda_platform MODULE [ARGUMENTS]")
install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
