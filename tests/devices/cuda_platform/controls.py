"""What a test can set and count in the stand-in driver."""

import ctypes
from enum import IntEnum


class Fault(IntEnum):
    """What a copy does when it meets a fault."""

    NONE = 0
    REFUSE = 1
    """The call returns an error, and the device works on."""
    CRASH = 2
    """The copy makes an illegal access when it runs, and every later call fails."""
    IGNORE = 3
    """The call succeeds, and no byte moves."""


HEALTHY = {
    "free_memory": 70 << 30,  # Allocations and page tables take from it.
    "pin_limit": 1 << 60,  # `cudaHostRegister` refuses to pin more bytes than this.
    "page_table_entry": 8,  # Device memory per pinned page.
    "takes_host_pointers": 1,  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    "batch_fault": Fault.NONE,
    "batch_fault_on_registered": Fault.NONE,
    "copy_fault_on_registered": Fault.NONE,  # The same for `cudaMemcpyAsync`.
    "largest_batch": 1 << 60,  # A longer batch crashes.
    "disorder": 0,  # In percent: how often a wait first advances a stream that is chosen at random.
    "dry_run": 0,  # Work is queued and counted, and then dropped.
    "sticky_error": 0,  # Set by work that fails. On a GPU, only the end of the process clears it.
}
COUNTS = ("copy_calls", "batch_calls", "descriptors", "pageable_copies", "registered_bytes_copied")


class DriverControls(ctypes.Structure):
    """`Controls` of machine.h."""

    _fields_ = tuple((name, ctypes.c_long) for name in (*HEALTHY, *COUNTS, "pinned_bytes"))
