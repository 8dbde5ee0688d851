"""The shape of what a run moves."""

import msgspec

from tqctl.bench.choices import Axis, Trip

STRING_BYTES = 1024
SHARING_READERS = 4
CHUNK_ROWS = 16
MINIBATCH_ROWS = 128
STEP_FIELDS = ["input_ids", "position_ids", "mask", "log_probs", "score"]

_FLOAT32_BYTES = 4
_TOKEN_BYTES = 32  # A token has an int64 in three of the step's fields, and a float32 in the other two.
_STEP_READERS = 2  # the scorer and the trainer


class Workload(msgspec.Struct, frozen=True):
    """The batch, and the number of clients that share its rows. Saved results store these fields by name.

    The batch's fields take turns: the first holds float32 tensors, the second strings, the third tensors, and so on.
    A step has `STEP_FIELDS` instead, and `seq_length` is the most tokens that one of its rollouts has.
    """

    batch_size: int
    seq_length: int
    fields: int
    clients: int = 1
    ragged: bool = False
    trip: Trip = Trip.BATCH

    @property
    def readers(self) -> int:
        if self.trip is Trip.SHARED:
            return SHARING_READERS
        if self.trip is Trip.STEP:
            return _STEP_READERS
        return self.clients

    @property
    def string_fields(self) -> int:
        return self.fields // 2

    @property
    def tensor_fields(self) -> int:
        return self.fields - self.string_fields

    @property
    def most_bytes(self) -> int:
        """The size of the batch. Ragged rows make it smaller than this."""
        if self.trip is Trip.STEP:
            return self.batch_size * self.seq_length * _TOKEN_BYTES
        tensor_bytes = self.tensor_fields * self.seq_length * _FLOAT32_BYTES
        string_bytes = self.string_fields * STRING_BYTES
        return self.batch_size * (tensor_bytes + string_bytes)

    @property
    def usual_put_bytes(self) -> int:
        """About how much one call writes."""
        rows = self.batch_size // self.clients
        if self.trip is Trip.STEP:
            rows = min(rows, CHUNK_ROWS)
        size = self.most_bytes // self.batch_size * rows
        if self.ragged:
            return size // 2
        return size

    @property
    def field_names(self) -> list[str]:
        if self.trip is Trip.STEP:
            return STEP_FIELDS
        return [f"field_{index}" for index in range(self.fields)]

    def along(self, axis: Axis) -> int:
        """Returns the number that a sweep along this axis varies."""
        if axis is Axis.SIZES:
            return self.batch_size
        if axis is Axis.FIELDS:
            return self.fields
        return self.clients

    def rows_of(self, client: int) -> int:
        """Returns how many rows this client gets when they are dealt out to the clients in turn."""
        return len(range(client, self.batch_size, self.clients))

    def __str__(self) -> str:
        if self.trip is Trip.STEP:
            return f"a step of {self.batch_size} rollouts of up to {self.seq_length} tokens"
        tensors = f"float32[{self.seq_length}]"
        if self.ragged:
            tensors = f"float32[≤{self.seq_length}]"
        if self.fields > 1:
            text = f"{self.batch_size} rows × {self.fields} fields of {tensors} and 1 KiB strings"
        else:
            text = f"{self.batch_size} rows × {self.fields} field of {tensors}"
        if self.clients > 1:
            text += f", {self.clients} clients"
        if self.trip is Trip.SHARED:
            text += f", shared by {SHARING_READERS} readers"
        return text
