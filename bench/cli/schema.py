import json


def schema() -> None:
    """Print the JSON Schema of a result file."""
    from pydantic import TypeAdapter

    from bench.results.schema import SCHEMA, Result

    found = TypeAdapter(Result).json_schema()
    found["properties"]["schema"] = {"const": SCHEMA}
    found["required"].insert(0, "schema")
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(head | found | {"title": "A result of bench"}, indent=1))
