"""Generates the JSON Schema of a result file from the classes that read such a file."""

import json

from pydantic import TypeAdapter

from bench.results.schema import SCHEMA, Result


def result_schema() -> str:
    schema = TypeAdapter(Result).json_schema()
    schema["properties"]["schema"] = {"const": SCHEMA}
    schema["required"].insert(0, "schema")
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(head | schema | {"title": "A result of bench"}, indent=1)
