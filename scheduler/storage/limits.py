"""What a plan file may hold. Saving and loading both check, so that whatever is saved can be loaded."""

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, count: int) -> None:
        if count > self.most:
            raise ValueError(f"it has {count} {self.what}, but the limit is {self.most}")


# A command and its buffer take two records and about 250 bytes.
TEXT_BYTES = Limit(2**28, "bytes of records")
RECORDS = Limit(2_000_000, "records")
RECORD_BYTES = Limit(2**23, "bytes in one record")  # Parsing can take 50 times as much memory.
BUFFER_BYTES = Limit(2**40, "bytes in one buffer")
VIEW_STEPS = Limit(256, "steps in one record")
LOOP_DEPTH = Limit(64, "nested loops")
