"""The first release's names for single flags, reached only through their old path in `bench.moved`."""

from bench.cli import options
from bench.cli.groups import flags_of
from bench.core.options import BuildOptions, QuantizationOptions
from bench.running.request import Request

_GROUPS = (
    options.net_flags,
    options.preprocessing_flags,
    options.float_flags,
    *map(flags_of, (BuildOptions, QuantizationOptions, Request)),
)
_FLAGS = {
    keyword.title().replace("_", ""): annotation
    for group in _GROUPS
    for keyword, annotation in group.__annotations__.items()
}


def __getattr__(name: str) -> object:
    if name not in _FLAGS:
        raise AttributeError(name)
    return _FLAGS[name]
