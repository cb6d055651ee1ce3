def schema() -> None:
    """Print the JSON Schema of a result file."""
    from bench.results.json_schema import result_schema

    print(result_schema())
