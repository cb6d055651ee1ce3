"""Choosing packages by their tags, as CK does."""

from collections.abc import Iterable, Mapping

from bench.core.errors import BenchError, did_you_mean
from bench.workloads.catalog import modern, packages
from bench.workloads.package import read_package

Tags = str | Iterable[str]


def split_tags(tags: Tags) -> list[str]:
    texts = [tags] if isinstance(tags, str) else tags
    return [tag for text in texts for word in text.split(",") if (tag := word.strip().lower())]


def with_tags(tags_by_name: Mapping[str, Iterable[str]], tags: Tags) -> list[str]:
    """Returns the names that have every given tag, and none of the tags written as ~tag."""
    wanted = split_tags(tags)
    known = {name: set(map(str.lower, own)) for name, own in tags_by_name.items()}
    chosen = [
        name
        for name, own in known.items()
        if all(tag[1:] not in own if tag.startswith("~") else tag in own for tag in wanted)
    ]
    if not chosen:
        every = sorted(set().union(*known.values()))
        hint = "".join(did_you_mean(tag, every) for tag in wanted if tag not in every)
        raise BenchError(
            f"No package has the tags {', '.join(wanted)}.{hint} There are: {', '.join(every) or 'none'}."
        )
    return chosen


def tagged(tags: Tags) -> list[str]:
    """Returns the names of the built-in and added packages that match the tags."""
    # The PyTorch packages need an extra, so leaving out other tags is not enough to choose them.
    unasked = modern().values() if all(tag.startswith("~") for tag in split_tags(tags)) else ()
    folders = {name: folder for name, folder in packages().items() if folder not in unasked}
    return with_tags({name: read_package(folder).manifest.tags for name, folder in folders.items()}, tags)
