"""How one of the stand-in's engines was built. An engine is an ONNX file, whose doc_string may say:

built as {"profiles": [[least, best, most], ...], "max_batch": 4, "host_code": true, "plugin": "Name"}

Profiles are of the batch size, and `max_batch` makes the batch implicit. The stand-in's own builder writes
"ranges" instead, with each open input's name and its three shapes.
"""

import json
import re

STANDARD_PLUGIN = "ROIAlign_TRT"


def with_ranges(plan, ranges):
    """A field that is added to the end of an ONNX file replaces the same field before it."""
    text = ("built as " + json.dumps({"ranges": list(ranges.items())})).encode().ljust(128)
    return plan + bytes([0x32, len(text) % 128 + 128, len(text) // 128]) + text if ranges else plan


class Built:
    def __init__(self, plan):
        found = re.search(rb"built as (\{[^}]*\})", bytes(plan))
        notes = json.loads(found.group(1).decode()) if found else {}
        self.profiles = notes.get("profiles", [[1, 4, 4]])
        self.max_batch, self.has_host_code = notes.get("max_batch"), notes.get("host_code", False)
        self.plugin = notes.get("plugin", STANDARD_PLUGIN if b"RoiAlign" in bytes(plan) else None)
        self.ranges = dict(notes.get("ranges", ()))
        self.taken = set()  # the profiles that contexts hold

    def declared(self, shape, is_input, profile=None):
        """A shape as the engine reports it. A size that is fixed within one profile shows as fixed there."""
        if self.max_batch:
            return shape[1:] + ([] if is_input or len(shape) > 2 else [1, 1])
        if profile is not None and self.profiles[profile][0] == self.profiles[profile][2]:
            return [self.profiles[profile][0] if size < 0 else size for size in shape]
        return shape

    def shapes(self, shape, profile):
        return [[batch if size < 0 else size for size in shape] for batch in self.profiles[profile]]
