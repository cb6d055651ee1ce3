"""Declares a backend's own settings, which users give as `--option KEY=VALUE`."""

import re
from typing import Callable, Dict, NamedTuple

from ..wire import Fields

ON, OFF = "on", "off"
_SWITCHES = {ON: ("on", "true", "yes", "1"), OFF: ("off", "false", "no", "0")}
_MIB_IN = {"": 1, "m": 1, "g": 1024}


class Setting(NamedTuple):
    takes: str  # the values that it takes, as an error message lists them
    # Returns the one spelling of a value that results record, or raises ValueError. It runs on the host.
    spell: Callable[[str], str]
    is_device_key: bool = False  # whether it overrides the key of that name in devices.toml


def chosen(spec: Fields) -> Dict[str, str]:
    """Returns the settings of a build by key. The host has checked each value."""
    return dict(entry.split("=", 1) for entry in spec.get("settings") or ())


def one_of(*words: str) -> Setting:
    def spell(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(text)
        return text.lower()

    return Setting(f"{', '.join(words[:-1])} or {words[-1]}", spell)


def switch() -> Setting:
    def spell(text: str) -> str:
        for word, spellings in _SWITCHES.items():
            if text.lower() in spellings:
                return word
        raise ValueError(text)

    return Setting("on or off", spell)


def matching(pattern: str, takes: str, is_device_key: bool = False, in_lower_case: bool = False) -> Setting:
    def spell(text: str) -> str:
        if not re.fullmatch(pattern, text, re.IGNORECASE):
            raise ValueError(text)
        return text.lower() if in_lower_case else text

    return Setting(takes, spell, is_device_key)


def whole_number(most: int) -> Setting:
    def spell(text: str) -> str:
        if not 0 <= int(text) <= most:
            raise ValueError(text)
        return str(int(text))

    return Setting(f"a number from 0 to {most}", spell)


def mebibytes() -> Setting:
    def spell(text: str) -> str:
        found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) *(?:([mg])(?:i?b)?)?", text.lower())
        if not found or float(found.group(1)) > 2**20:
            raise ValueError(text)
        return str(round(float(found.group(1)) * _MIB_IN[found.group(2) or ""]))

    return Setting("a size in MiB, such as 512 or 2G", spell)


def weight_settings() -> Dict[str, Setting]:
    """Returns the settings of the host's quantiser of a decoder's weights."""
    return {
        "scheme": one_of("gptq", "gptq-symmetric", "nearest", "nearest-symmetric"),
        "group_size": one_of("16", "32", "64", "128", "256"),
    }
