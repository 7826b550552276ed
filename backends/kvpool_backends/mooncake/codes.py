"""Mooncake's return codes, and what each tells a user."""

NO_SPACE = -200
BAD_ARGUMENT = -600
NOT_READY = -703
NOT_FOUND = -704
LEASE_EXPIRED = -707
"""The bytes arrived, but so late that the master may have given their place to another object."""
TRANSFER_FAILED = -800
RPC_FAILED = (-900, -901)
"""A call to the master failed, or one to the node that has an object on its SSD."""

_MEANINGS = {
    -1: "Mooncake had an internal error",
    -10: "a buffer of Mooncake's is too small",
    -101: "the master does not know that segment",
    -103: "the master does not know this client",
    NO_SPACE: "no segment has room",
    -300: "this client and the master are incompatible releases of Mooncake",
    BAD_ARGUMENT: "Mooncake rejects the arguments; check replica_num and the other placement settings",
    -601: "another client is writing the object",
    -700: "the master no longer expects this write",
    -701: "the object cannot be read",
    -702: "the object has no copy that this client can use",
    NOT_READY: "the object is still being written",
    NOT_FOUND: "the object is not there",
    -705: "the object is there already",
    -706: "the object is leased to a reader",
    LEASE_EXPIRED: "the transfer outlasted its lease; raise the master's --default_kv_lease_ttl",
    -708: "the object is being copied or moved",
    -712: "the object's copy has gone with its node",
    TRANSFER_FAILED: "a storage node cannot be reached from here; check its address, routes and ports",
    -900: "the connection failed",
    -901: "the answer did not come in time",
    -1000: "the master cannot use etcd",
    -1010: "the master is not serving yet, or is not the leader",
    -1011: "the master's mode does not allow this",
    -1100: "the object's file on a node's SSD is missing",
    -1101: "a node cannot open a file on its SSD",
    -1102: "a node cannot read its SSD",
    -1103: "a node cannot write to its SSD",
    -1300: "the master was started without --enable_offload",
    -1700: "the tenant in mooncake.tenant_id has used up its quota",
    -1701: "the master has no quota for the tenant in mooncake.tenant_id",
}


def describe(code: int) -> str:
    """Returns a code's meaning as the end of a sentence."""
    return f"{_MEANINGS.get(code, 'set MC_LOG_LEVEL=INFO to see the cause')} (code {code})"
