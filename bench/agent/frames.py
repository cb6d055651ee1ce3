"""What the pipe between host and agent carries: a greeting, then frames. An empty frame is a heartbeat."""

import struct

# Login scripts may print first, so the host reads until it sees this.
GREETING = b"bench agent is listening\n"
LENGTH = struct.Struct("<I")
HEARTBEAT = LENGTH.pack(0)
MAX_BYTES = 2**18
# Either end takes the other for dead once it has missed this many.
BEATS_IN_A_SILENCE = 12
# A worker exits with this to be replaced by a new one, on the same link.
RENEW_STATUS = 75
