"""Gives each precision its colour, in the report and in figures alike."""

# Red and green are kept for losses and gains.
_COLOURS = {
    "fp32": "#4c86c6",
    "tf32": "#4aa5b5",
    "fp16": "#e8862d",
    "bf16": "#b98b5e",
    "int8": "#8e63c7",
    "fp8": "#d070ad",
}
OTHER = "#7f8c99"
WRONG = "#d6493c"


def colour_of(precision: str | None) -> str:
    return _COLOURS.get(precision or "", OTHER)
