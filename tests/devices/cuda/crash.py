"""Opens a device on a driver whose named fault ends the context. Torch then aborts, so it runs by itself."""

import sys
from contextlib import closing

from kvpool.config import Settings
from kvpool.store import StoreContext, open_store
from tests.devices.cuda.helpers import POOL, opened, small_section
from tests.devices.cuda_platform import gpu
from tests.devices.cuda_platform.controls import Fault

setattr(gpu.controls, sys.argv[1], Fault.CRASH)
with closing(open_store(StoreContext(Settings.of(POOL)))) as store:
    opened(small_section(), store, batch=sys.argv[1].startswith("batch"))
