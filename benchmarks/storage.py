"""The options of the storage modes that are measured and tested."""

from typing import Any

TORCH_STORAGE: dict[str, Any] = {
    "master_weights": None,
    "state_dtype": "bfloat16",
    "rounding": "nearest",
}
EIGHT_BYTES: dict[str, Any] = {"master_weights": "int16", "state_dtype": "bfloat16"}
FIVE_BYTES: dict[str, Any] = {"master_weights": "int8", "state_dtype": "int8"}
THREE_BYTES: dict[str, Any] = {"master_weights": None, "state_dtype": "int4"}
COMPACT = {"8 bytes": EIGHT_BYTES, "5 bytes": FIVE_BYTES, "3 bytes": THREE_BYTES}
